! Sends five messages from each rank and makes five collective calls, through the Fortran binding that the
! preprocessor picks: MPIF_H, USE_MPI or USE_MPI_F08.
#if defined(USE_MPI_F08)
#define HANDLE(kind) type(kind)
#define STATUS(name) type(MPI_Status) :: name
#define FIELD(status, name) status%name
#else
#define HANDLE(kind) integer
#define STATUS(name) integer :: name(MPI_STATUS_SIZE)
#define FIELD(status, name) status(name)
#endif
program bindings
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
    call exchange(modulo(rank + 1, ranks), modulo(rank - 1, ranks))
    call MPI_Finalize(error)

contains

    subroutine exchange(next, previous)
        integer, intent(in) :: next, previous
        integer, volatile :: mine(1), theirs(2)
        integer :: turn, index, count
        HANDLE(MPI_Request) :: requests(3)
        HANDLE(MPI_Message) :: message
        STATUS(status)

        ! One array holds the requests of messages and of a collective.
        mine = rank
        call MPI_Irecv(theirs, 2, MPI_INTEGER, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, requests(1), error)
        call MPI_Ibarrier(MPI_COMM_WORLD, requests(2), error)
        call MPI_Issend(mine, 1, MPI_INTEGER, next, 7, MPI_COMM_WORLD, requests(3), error)
        ! In MPICH 4.0's mpi_f08 the index counts from 0, so it is not used.
        do while (requests(1) /= MPI_REQUEST_NULL)
            call MPI_Waitany(3, requests, index, status, error)
        end do
        call MPI_Get_count(status, MPI_INTEGER, count, error)
        if (FIELD(status, MPI_SOURCE) /= previous .or. FIELD(status, MPI_TAG) /= 7) error stop 'wrong status'
        if (count /= 1) error stop 'wrong count'
        call MPI_Waitall(3, requests, MPI_STATUSES_IGNORE, error)
        if (theirs(1) /= previous) error stop 'wrong message'

        call MPI_Recv_init(theirs, 1, MPI_INTEGER, previous, 8, MPI_COMM_WORLD, requests(1), error)
        call MPI_Send_init(mine, 1, MPI_INTEGER, next, 8, MPI_COMM_WORLD, requests(2), error)
        do turn = 1, 3
            mine = 10*turn + rank
            call MPI_Startall(2, requests, error)
            call MPI_Waitall(2, requests, MPI_STATUSES_IGNORE, error)
            if (theirs(1) /= 10*turn + previous) error stop 'wrong persistent message'
        end do
        call MPI_Request_free(requests(1), error)
        call MPI_Request_free(requests(2), error)

        mine = -rank
        call MPI_Isend(mine, 1, MPI_INTEGER, next, 9, MPI_COMM_WORLD, requests(1), error)
        call MPI_Mprobe(previous, 9, MPI_COMM_WORLD, message, status, error)
        call MPI_Mrecv(theirs, 1, MPI_INTEGER, message, status, error)
        call MPI_Wait(requests(1), MPI_STATUS_IGNORE, error)
        if (theirs(1) /= -previous .or. requests(1) /= MPI_REQUEST_NULL) error stop 'wrong matched message'
    end subroutine
end program
