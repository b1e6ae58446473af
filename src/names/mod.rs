//! Canonical names, clone and fragment suffixes, and base names.
