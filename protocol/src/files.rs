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
    /// Writes the machine's [`Usage`], with the file system that holds the path.
    Usage = 10,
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
    /// Whether entries have their further fields, and whether writing, moving and making a
    /// directory end with the [`Entry`] of the result.
    #[prost(bool, tag = "9")]
    pub detailed: bool,
    /// If not empty, a file that is written loses the extended attributes that begin so.
    #[prost(string, tag = "10")]
    pub attribute_prefix: String,
    /// It then gets these.
    #[prost(message, repeated, tag = "11")]
    pub attributes: Vec<Attribute>,
}

/// An extended attribute.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct Attribute {
    /// With its namespace, such as `user.`.
    #[prost(string, tag = "1")]
    pub name: String,
    /// Any bytes.
    #[prost(bytes = "vec", tag = "2")]
    pub value: Vec<u8>,
}

/// How much of its machine a guest uses. Sizes are in bytes.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
#[expect(missing_docs, reason = "the names say all")]
pub struct Usage {
    #[prost(uint64, tag = "1")]
    pub memory_total: u64,
    #[prost(uint64, tag = "2")]
    pub memory_used: u64,
    #[prost(uint64, tag = "3")]
    pub memory_cached: u64,
    #[prost(uint64, tag = "4")]
    pub disk_total: u64,
    #[prost(uint64, tag = "5")]
    pub disk_used: u64,
    /// The CPUs' time since the boot, without and with that spent idle.
    #[prost(uint64, tag = "6")]
    pub busy_ticks: u64,
    #[prost(uint64, tag = "7")]
    pub all_ticks: u64,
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
    /// The owner's name. This and the rest are given only if the job is `detailed`.
    #[prost(string, tag = "8")]
    pub owner: String,
    /// The group's name.
    #[prost(string, tag = "9")]
    pub group: String,
    /// Where a link leads in the end, unless it leads nowhere.
    #[prost(bytes = "vec", tag = "10")]
    pub resolved: Vec<u8>,
    /// The mode of that.
    #[prost(uint32, tag = "11")]
    pub resolved_mode: u32,
    /// Up to 4 KiB of its attributes that begin with `user.`.
    #[prost(message, repeated, tag = "12")]
    pub attributes: Vec<Attribute>,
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
