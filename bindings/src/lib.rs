//! Hawser behind foreign ABIs.
