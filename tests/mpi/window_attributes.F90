! Asks each flavor of window for its attributes, through the Fortran binding that the preprocessor picks.
#if defined(USE_MPI_F08)
#define WINDOW type(MPI_Win)
#define ADDRESS type(c_ptr)
#else
#define WINDOW integer
#define ADDRESS integer(MPI_ADDRESS_KIND)
#endif
program window_attributes
    use iso_c_binding
#if defined(USE_MPI_F08)
    use mpi_f08
#elif defined(USE_MPI)
    use mpi
#endif
    implicit none
#if defined(MPIF_H)
    include 'mpif.h'
#endif
    integer(MPI_ADDRESS_KIND), parameter :: bytes = 40, zero = 0
    integer, target :: memory(10)
    integer :: error
    ADDRESS :: base
    WINDOW :: window

    call MPI_Init(error)
    call MPI_Win_create(memory, bytes, 4, MPI_INFO_NULL, MPI_COMM_WORLD, window, error)
    call check(MPI_WIN_FLAVOR_CREATE, transfer(c_loc(memory), zero), bytes, 4)
#if !defined(CREATED_ONLY)
    call MPI_Win_allocate(bytes, 8, MPI_INFO_NULL, MPI_COMM_WORLD, base, window, error)
    call MPI_Win_fence(0, window, error)
    call MPI_Get(memory, 1, MPI_INTEGER, 0, zero, 1, MPI_INTEGER, window, error)
    call MPI_Win_fence(0, window, error)
    call check(MPI_WIN_FLAVOR_ALLOCATE, transfer(base, zero), bytes, 8)
    call MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, window, error)
    call check(MPI_WIN_FLAVOR_DYNAMIC, zero, zero, 1)
#endif
    call MPI_Finalize(error)

contains

    integer(MPI_ADDRESS_KIND) function attribute(key)
        integer, intent(in) :: key
        logical :: found
        call MPI_Win_get_attr(window, key, attribute, found, error)
        if (.not. found) error stop 'no such attribute'
    end function

    subroutine check(flavor, start, size, unit)
        integer, intent(in) :: flavor, unit
        integer(MPI_ADDRESS_KIND), intent(in) :: start, size
        if (attribute(MPI_WIN_CREATE_FLAVOR) /= flavor) error stop 'wrong flavor'
        if (attribute(MPI_WIN_BASE) /= start) error stop 'wrong base'
        if (attribute(MPI_WIN_SIZE) /= size) error stop 'wrong size'
        if (attribute(MPI_WIN_DISP_UNIT) /= unit) error stop 'wrong unit'
        call MPI_Win_free(window, error)
    end subroutine
end program
