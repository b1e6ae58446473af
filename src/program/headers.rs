//! Which of the loader's own tables the program refers to.
