! Fortran has no exceptions: errors come back from the run-time library, and arrays are freed on leaving a block.
program main
  implicit none
  integer :: round, number, status
  integer(8) :: total = 0
  character(8) :: text
  do round = 1, 5000
    write (text, '(i8)') round
    if (command_argument_count() > 0 .and. mod(round, 500) == 0) text = 'nonsense'
    read (text, *, iostat=status) number
    if (status /= 0) then
      block
        integer, allocatable :: cells(:)
        cells = [(number, number = 1, round)]
        print '(a, i0)', 'unreadable: ', sum(cells)
      end block
    else
      total = total + number
    end if
  end do
  print '(i0)', total
end program
