//! Applications as they are shipped: folders, wheels, Debian packages, archives and overlays.

mod change;
mod compression;
mod deb;
mod folder;
mod kind;
mod library_name;
pub mod overlay;
mod tarball;
mod tree;
mod unpack;
mod wheel;

pub use change::FileChange;
pub use folder::has_same_content;
pub use kind::TreeKind;
pub use library_name::library_stem;
pub use tree::{Tree, TreeBinary};
