repo:
  namespace: hawser
