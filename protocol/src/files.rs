//! The messages of jobs that work on the guest's files.

use prost::{Enumeration, Message};

/// What a [`FileJob`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum FileAction {
    /// Writes one [`Entry`], which describes the path itself even if that is a link.
    Stat = 0,
    /// Writes the file's bytes, from `offset`.
    Read = 1,
    /// Replaces the file's contents with the job's input, making it and its parents if need be.
    Write = 2,
    /// Writes an [`Entry`] for all that is in the directory, down to `depth`.
    List = 3,
    /// Moves it to `to`, making that path's parents.
    Move = 4,
    /// Removes it, and all that is in it.
    Remove = 5,
    /// Makes the directory and its parents.
    MakeDirectory = 6,
    /// Writes a [`Change`] for each change, down to `depth`, until it is killed.
    Watch = 7,
    /// Unpacks the tar archive that is the job's input beneath the directory.
    Unpack = 8,
    /// Kills what jobs have left running, and writes all changes to the root as an OCI layer.
    Export = 9,
}

/// Works on the guest's files. The job exits with 0, or else with an `errno`.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct FileJob {
    /// A [`FileAction`].
    #[prost(enumeration = "FileAction", tag = "1")]
    pub action: i32,
    /// What to work on.
    #[prost(bytes = "vec", tag = "2")]
    pub path: Vec<u8>,
    /// Where relative paths start, as in [`Exec`](crate::Exec).
    #[prost(bytes = "vec", tag = "3")]
    pub directory: Vec<u8>,
    /// Whose rights apply, as in [`Exec`](crate::Exec).
    #[prost(string, tag = "4")]
    pub user: String,
    /// Where to move it.
    #[prost(bytes = "vec", tag = "5")]
    pub to: Vec<u8>,
    /// Where reading starts.
    #[prost(uint64, tag = "6")]
    pub offset: u64,
    /// How many levels beneath the directory's own entries count too.
    #[prost(uint32, tag = "7")]
    pub depth: u32,
    /// The `USER[:GROUP]` to whom new directories and unpacked files are given, if any.
    #[prost(string, tag = "8")]
    pub owner: String,
}

/// Describes a file. In a stream, each follows its length as a varint.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct Entry {
    /// Absolute.
    #[prost(bytes = "vec", tag = "1")]
    pub path: Vec<u8>,
    /// The type and the permissions, as in `st_mode`.
    #[prost(uint32, tag = "2")]
    pub mode: u32,
    /// In bytes.
    #[prost(uint64, tag = "3")]
    pub size: u64,
    /// The owner.
    #[prost(uint32, tag = "4")]
    pub uid: u32,
    /// The group.
    #[prost(uint32, tag = "5")]
    pub gid: u32,
    /// When it was last written, in nanoseconds since 1970.
    #[prost(sint64, tag = "6")]
    pub modified_nanos: i64,
    /// What a symbolic link holds.
    #[prost(bytes = "vec", tag = "7")]
    pub target: Vec<u8>,
}

/// What has happened to a watched path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum ChangeKind {
    /// Nothing yet: this comes first, once the watch is in place.
    Ready = 0,
    /// It has appeared.
    Created = 1,
    /// Its contents have changed.
    Written = 2,
    /// It has been removed.
    Removed = 3,
    /// It has been moved away. Its new path is reported as created.
    Moved = 4,
    /// Its mode, owner or times have changed.
    Attributes = 5,
    /// Changes came faster than they were read, and some were lost.
    Overflow = 6,
}

/// One change. In a stream, each follows its length as a varint.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct Change {
    /// A [`ChangeKind`].
    #[prost(enumeration = "ChangeKind", tag = "1")]
    pub kind: i32,
    /// Absolute.
    #[prost(bytes = "vec", tag = "2")]
    pub path: Vec<u8>,
}
