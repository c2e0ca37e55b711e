! Heat flows round a ring of images, which put their edge cells into each other's halos.
!
!     caf examples/coarrays.f90 -o coarrays
!     hawser run -- mpiexec -n 4 ./coarrays
program coarrays
  use iso_fortran_env, only: atomic_int_kind, real64
  implicit none
  integer, parameter :: cells = 1000, steps = 200
  real(real64) :: heat(0:cells + 1)[*], total
  integer(atomic_int_kind) :: finished[*], count
  integer :: left, right, step, image

  left = modulo(this_image() - 2, num_images()) + 1
  right = modulo(this_image(), num_images()) + 1
  heat = 0
  if (this_image() == 1) heat(cells) = 1
  call atomic_define(finished, 0)
  sync all

  do step = 1, steps
    heat(cells + 1)[left] = heat(1)
    heat(0)[right] = heat(cells)
    sync all
    heat(1:cells) = (heat(0:cells - 1) + 2 * heat(1:cells) + heat(2:cells + 1)) / 4
    sync all
  end do
  call atomic_add(finished[1], 1)
  sync all

  if (this_image() == 1) then
    total = sum([(sum(heat(1:cells)[image]), image = 1, num_images())])
    call atomic_ref(count, finished)
    ! The heat is kept, and has spread as far to the right of its source, on the next image, as to the left.
    if (abs(total - 1) > 1e-12 .or. abs(heat(5)[right] - heat(cells - 5)) > 1e-12) error stop "the heat went astray"
    if (count /= num_images()) error stop "an image was not counted"
    print '(a, i0, a)', "the answer is correct on ", num_images(), " images"
  end if
end program
