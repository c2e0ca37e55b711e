! Makes four collective calls through the Fortran binding that the preprocessor picks: MPIF_H, USE_MPI or USE_MPI_F08.
program collectives
#if defined(USE_MPI_F08)
    use mpi_f08
#elif defined(USE_MPI)
    use mpi
#endif
    implicit none
#if defined(MPIF_H)
    include 'mpif.h'
#endif
    integer :: rank, ranks, error
    integer, allocatable :: everyone(:)
    double precision :: total(1)
    logical :: found(2)

    call MPI_Init(error)
    call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
    call MPI_Comm_size(MPI_COMM_WORLD, ranks, error)
    allocate (everyone(ranks))

    total = rank + 1
    call MPI_Allreduce(MPI_IN_PLACE, total, 1, MPI_DOUBLE_PRECISION, MPI_SUM, MPI_COMM_WORLD, error)
    if (nint(total(1)) /= ranks*(ranks + 1)/2) error stop 'wrong sum'
    call MPI_Scan([rank == 0, .false.], found, 2, MPI_LOGICAL, MPI_LOR, MPI_COMM_WORLD, error)
    if (.not. found(1) .or. found(2)) error stop 'wrong scan'
    call MPI_Allgather([rank], 1, MPI_INTEGER, everyone, 1, MPI_INTEGER, MPI_COMM_WORLD, error)
    if (everyone(ranks) /= ranks - 1) error stop 'wrong gather'
    call MPI_Barrier(MPI_COMM_WORLD, error)
    call MPI_Finalize(error)
end program
