//! Making a file that is like an old one in all but its content.

use std::fs::{self, File, Metadata, OpenOptions, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt, lchown};
use std::path::Path;

use filetime::FileTime;

/// Without it, a file's mode would give its group what the list gave only to some.
pub const ACCESS_LIST: &str = "system.posix_acl_access";
/// These vouch for the old content.
const SIGNATURES: [&str; 2] = ["security.ima", "security.evm"];

/// A new file, which is private until it gets its mode.
pub fn create(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)
}

/// Writes a new file. The hole that an output has for zero-filled data stays one.
pub fn fill(file: &File, content: &[u8]) -> io::Result<()> {
    const PIECE: usize = 1 << 20;
    let pieces = (0..).step_by(PIECE).zip(content.chunks(PIECE));
    let mut filled = pieces.filter(|(_, piece)| piece.iter().any(|&byte| byte != 0));
    filled.try_for_each(|(offset, piece)| file.write_all_at(piece, offset))?;
    file.set_len(content.len() as u64)
}

/// Gives a file the owner and the group of `model`, as far as that is allowed.
pub fn try_to_give(path: &Path, model: &Metadata) {
    let _ = lchown(path, Some(model.uid()), Some(model.gid())).or_else(|_| lchown(path, None, Some(model.gid())));
}

/// The mode of `model` for a file with the owners of `own`. A set-id bit stays only if it would grant the same rights,
/// and a group gets rights only if it is the same.
pub fn mode_for(model: &Metadata, own: &Metadata) -> u32 {
    let lost_user = if own.uid() == model.uid() { 0 } else { libc::S_ISUID };
    let as_others = libc::S_IRWXG & !(model.mode() << 3);
    let lost_group = if own.gid() == model.gid() { 0 } else { libc::S_ISGID | as_others };
    model.mode() & !(lost_user | lost_group)
}

/// Copies owners, extended attributes, mode and times. `model` describes `from`. No link is followed.
pub fn copy(from: &Path, model: &Metadata, to: &Path) -> io::Result<()> {
    // First, since this clears set-id bits and capabilities.
    try_to_give(to, model);
    for name in xattr::list(from).into_iter().flatten().filter(|name| SIGNATURES.iter().all(|other| name != other)) {
        let Ok(Some(value)) = xattr::get(from, &name) else { continue };
        xattr::set(to, &name, &value).or_else(|error| if name == ACCESS_LIST { Err(error) } else { Ok(()) })?;
    }
    if !model.is_symlink() {
        fs::set_permissions(to, Permissions::from_mode(mode_for(model, &to.metadata()?)))?;
    }
    let (read, modified) = (FileTime::from_last_access_time(model), FileTime::from_last_modification_time(model));
    filetime::set_symlink_file_times(to, read, modified)
}
