//! Pure graph algorithms on sizes and counts.
