//! What a request's `USER[:GROUP]` means, by an image's `/etc/passwd` and `/etc/group`, as in Docker.

/// A user of the guest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Account {
    /// Its id.
    pub uid: u32,
    /// Its group.
    pub gid: u32,
    /// That group, and the others that it is in.
    pub groups: Vec<u32>,
    /// A number that the image does not list has no name.
    pub name: Option<String>,
    /// Its home directory.
    pub home: String,
}

/// A name that the image does not list, or a number that is no id.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the image has no {kind} {name:?}")]
pub struct UnknownAccount {
    kind: &'static str,
    name: String,
}

impl Account {
    /// Looks `spec` up in the two tables. An empty one is root.
    pub fn resolve(spec: &str, passwd: &str, group_table: &str) -> Result<Self, UnknownAccount> {
        let (user, group) = spec.split_once(':').unwrap_or((spec, ""));
        let user = if user.is_empty() { "0" } else { user };
        let entry = rows::<6>(passwd).find(|[name, _, uid, ..]| *name == user || *uid == user);
        let (name, uid, primary_gid, home) = match entry {
            Some([name, _, uid, gid, _, home]) => (Some(name), uid, gid, home),
            None => (None, user, "0", "/"),
        };
        let uid = id(uid, "user")?;
        let gid = match rows::<3>(group_table).find(|[name, ..]| *name == group) {
            _ if group.is_empty() => id(primary_gid, "group")?,
            Some([_, _, gid]) => id(gid, "group")?,
            None => id(group, "group")?,
        };

        let mut groups = vec![gid];
        if group.is_empty() {
            let joined = rows::<4>(group_table)
                .filter(|[.., members]| members.split(',').any(|m| Some(m) == name));
            let joined = joined.filter_map(|[_, _, gid, _]| id(gid, "group").ok());
            groups.extend(joined.filter(|other| *other != gid));
        }
        Ok(Self {
            uid,
            gid,
            groups,
            name: name.map(str::to_owned),
            home: home.to_owned(),
        })
    }
}

/// The first `N` fields of each line. Missing ones are empty.
fn rows<const N: usize>(table: &str) -> impl Iterator<Item = [&str; N]> {
    table.lines().map(|line| {
        let mut fields = line.split(':');
        std::array::from_fn(|_| fields.next().unwrap_or_default())
    })
}

/// The kernel takes the largest id to mean "no change", which would leave a job as root.
fn id(text: &str, kind: &'static str) -> Result<u32, UnknownAccount> {
    let id = text.parse().ok().filter(|id| *id != u32::MAX);
    id.ok_or_else(|| UnknownAccount {
        kind,
        name: text.into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const PASSWD: &str =
        "root:x:0:0::/root:/bin/sh\n\nbroken\nuser:x:1000:1001::/home/user:/bin/sh\n";
    const GROUP: &str =
        "root:x:0:\n\nsudo:x:27:other,user\nuser:x:1001:user\nusers:x:100:username\n";

    fn describe(spec: &str) -> String {
        match Account::resolve(spec, PASSWD, GROUP) {
            Ok(it) => format!("{}:{} {:?} {}", it.uid, it.gid, it.groups, it.home),
            Err(unknown) => unknown.to_string(),
        }
    }

    #[test]
    fn a_listed_user_gets_its_groups_and_home_by_name_or_number() {
        assert_eq!(describe("user"), "1000:1001 [1001, 27] /home/user");
        assert_eq!(describe("1000"), describe("user"));
        assert_eq!(describe(""), "0:0 [0] /root");
    }

    #[test]
    fn a_given_group_replaces_all_others() {
        assert_eq!(describe("user:sudo"), "1000:27 [27] /home/user");
        assert_eq!(describe("user:5"), "1000:5 [5] /home/user");
    }

    #[test]
    fn a_number_needs_no_entry() {
        assert_eq!(describe("4242"), "4242:0 [0] /");
    }

    #[test]
    fn unknown_names_and_impossible_ids_are_refused() {
        assert_eq!(describe("nobody"), "the image has no user \"nobody\"");
        assert_eq!(describe("user:staff"), "the image has no group \"staff\"");
        assert_eq!(
            describe("4294967295"),
            "the image has no user \"4294967295\""
        );
    }
}
