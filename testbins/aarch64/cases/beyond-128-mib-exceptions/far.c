/* Exceptions, through frames whose calls go by way of veneers. */
//# sources: hazards/exceptions-split
char spacer[200 << 20] __attribute__((used));
