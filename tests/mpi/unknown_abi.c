// As a library, an MPI with an ABI of its own. As a program, its user.
#ifdef LIBRARY
int PMPI_Comm_get_attr(void) { return 0; }
int PMPI_Init(void) { return 42; }
int MPI_Init(void) { return 42; }
#else
#include <stdio.h>

int MPI_Init(void);

int main(void) { return MPI_Init() != 42 || puts("passed plain") < 0; }
#endif
