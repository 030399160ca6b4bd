use std::fs::{File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, UNIX_EPOCH};

use tar::EntryType;

use super::*;
use crate::Error;

impl Project {
    fn shell(&self, script: &str) {
        let status = Command::new("sh")
            .args(["-ec", script])
            .current_dir(self.path(""))
            .status();
        assert!(status.unwrap().success(), "{script}");
    }

    /// What GNU tar makes of a copy, in `../out`.
    fn extract(&self, copy: &Copy) {
        self.write("../copy.tar", tar_of(copy, false));
        self.shell("mkdir ../out; tar -xpf ../copy.tar -C ../out");
    }

    /// An archive of one member, whose name may be one that no tool would write.
    fn write_archive(&self, name: &str, kind: EntryType, size: u64, content: &[u8]) {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_entry_type(kind);
        header.set_mode(0o644);
        header.set_size(size);
        header.set_cksum();
        self.write("odd.tar", [header.as_bytes(), content].concat());
    }
}

#[test]
fn sources_land_where_docker_puts_them() {
    let project = Project::new(&[
        "a.txt",
        "b.txt",
        "c d",
        "src/.e",
        "src/sub/f.c",
        "lib/sub/g.c",
    ]);
    for (lines, directory, expected) in [
        ("COPY a.txt /x/y", "/x", "x/y"),
        ("COPY --link /a.txt /x/", "/x", "x/a.txt"),
        ("WORKDIR /w\nCOPY ./src/../a.txt .", "/w", "w/a.txt"),
        ("WORKDIR /w\nCOPY a.txt ../../y", "/", "y"),
        ("COPY src /x", "/x", "x/.e x/sub x/sub/f.c"),
        ("COPY a.txt src/sub/ /", "/", "a.txt f.c"),
        ("COPY *.txt /x", "/x", "x/a.txt x/b.txt"),
        ("COPY [^a].t?t none* x", "/x", "x/b.txt"),
        ("COPY */sub/*.c src/.* /", "/", "g.c f.c .e"),
        ("ARG N=c\nCOPY [\"$N d\", \"/e f/\"]", "/e f", "e f/c d"),
        ("ADD a.txt /x", "/", "x"),
    ] {
        let copy = project.copy(lines);
        assert_eq!(
            (copy.directory(), names(&copy).as_str()),
            (Path::new(directory), expected),
            "{lines}"
        );
    }
    assert_eq!(
        members(&project.copy("COPY a.txt /x"), true)[0].name,
        "x/a.txt"
    );
    assert!(project.docker("COPY none* /x/").steps.is_empty());
}

#[test]
fn gnu_tar_gets_back_modes_times_links_and_long_names() {
    let long = format!("src/{0}/{0}é", "n".repeat(120));
    let project = Project::new(&["src/run", &long, &format!("src/{}", "h".repeat(96))]);
    project.write("src/big", vec![7; 200_001]);
    project.shell(
        "chmod 4750 src/run; touch -d @1234 src/run; mkdir src/empty; touch src/$(printf '\\377')",
    );
    symlink(format!("/.//{long}/"), project.path("src/link")).unwrap();
    let socket = UnixListener::bind(project.path("src/socket")).unwrap();
    let copy = project.copy("COPY src /app");
    drop(socket);
    fs::remove_file(project.path("src/socket")).unwrap();
    project.extract(&copy);
    project.shell("diff -r --no-dereference src ../out/app");
    let run = project.path("../out/app/run").metadata().unwrap();
    assert_eq!((run.mode() & 0o7777, run.mtime()), (0o4750, 1234));
    assert!(
        members(&copy, false)
            .iter()
            .all(|it| it.header.uid().unwrap() + it.header.gid().unwrap() == 0)
    );
    assert_eq!(
        tar_of(&copy, false),
        tar_of(&project.copy("COPY src /app"), false)
    );
}

#[test]
fn chmod_is_octal_or_symbolic() {
    let project = Project::new(&["src/d/plain", "src/program"]);
    project.shell("chmod 700 src/d src/program; chmod 600 src/d/plain");
    for (mode, expected) in [
        ("0644", [0o644; 3]),
        ("+x", [0o711; 3]),
        ("u=rwX,go=rX", [0o755, 0o644, 0o755]),
        ("u-w+s,g+r", [0o4540, 0o4440, 0o4540]),
    ] {
        let members = members(&project.copy(&format!("COPY --chmod={mode} src /")), false);
        let modes: Vec<_> = members
            .iter()
            .map(|member| member.header.mode().unwrap())
            .collect();
        assert_eq!(modes, expected, "{mode}");
    }
}

#[test]
fn a_heredoc_becomes_a_file_that_is_expanded_unless_its_name_is_quoted() {
    let project = Project::new(&[]);
    let copy = project.copy("ARG V=1\nCOPY --chown=u$V <<a <<-\"b\" /x/\n'$V' \\$V\na\n\t$V\n\tb");
    let files: Vec<_> = members(&copy, false)
        .iter()
        .map(|it| format!("{} {}", it.name, it.text))
        .collect();
    assert_eq!(files, ["x/a '1' $V\n", "x/b $V\n"]);
    assert_eq!(copy.owner(), "u1");
    assert_eq!(
        names(&project.copy("COPY <<EOF /etc/motd\nEOF")),
        "etc/motd"
    );
}

#[test]
fn dockerignore_has_dockers_meaning() {
    let project = Project::new(&["a.md", "b.c", "d/a.md", "d/e/b.c"]);
    for (rules, expected) in [
        ("*.md", "b.c d d/a.md d/e d/e/b.c"),
        ("**/*.md", "b.c d d/e d/e/b.c"),
        ("**.c", "a.md d d/a.md d/e"),
        ("# a.md\n\n.\n../b.c\n /d/e/../e/ ", "a.md b.c d d/a.md"),
        ("*/*/?.[a-c]\ne", "a.md b.c d d/a.md d/e"),
        ("d/**", "a.md b.c d"),
        ("d/**/a.md\nb\\.c", "a.md d d/e d/e/b.c"),
        ("d\n! d/e/b.c", "a.md b.c d d/e d/e/b.c"),
        ("!d/e/b.c\nd", "a.md b.c"),
        ("*\n!*.md", "a.md"),
        ("**\n!**/*.md", "a.md d d/a.md"),
        ("*\n!d\nd/e", "d d/a.md"),
    ] {
        project.write(".dockerignore", format!("{rules}\n.dockerignore"));
        assert_eq!(names(&project.copy("COPY . /")), expected, "{rules}");
    }

    project.write(".dockerignore", "*.md\nd\n!d/e/other");
    symlink("a.md", project.path("alias")).unwrap();
    for source in ["a.md", "alias", "d", "d/e/b.c"] {
        project.refuses(
            "r.toml",
            format!("base = 'a'\n[[steps]]\ncopy = '{source}'"),
            3,
            "left out by .dockerignore",
        );
    }
    assert_eq!(names(&project.copy("COPY ?.* /")), "b.c");
    project.write(".dockerignore", "a\n[b");
    let message = project
        .plan("Dockerfile", "FROM a\nCOPY . /")
        .unwrap_err()
        .to_string();
    assert!(
        message.contains(".dockerignore:2: `[b` is not a valid pattern"),
        "{message}"
    );
    project.write("../Dockerfile.dockerignore", "b.c");
    assert_eq!(names(&project.copy("COPY ?.* /")), "a.md");
}

#[test]
fn no_source_leads_out_of_the_context() {
    let project = Project::new(&["../outside/private", "d/file"]);
    symlink("../outside", project.path("up")).unwrap();
    symlink(
        project.path("../outside/private"),
        project.path("d/absolute"),
    )
    .unwrap();
    symlink("d/file", project.path("inside")).unwrap();
    for source in [
        "..",
        "../outside/private",
        "d/../../outside",
        "up",
        "up/private",
        "u*/p*",
        "d/absolute",
    ] {
        project.refuses(
            "Dockerfile",
            format!("FROM a\nCOPY {source} /"),
            2,
            "leads out of the context",
        );
    }
    let followed = &members(&project.copy("COPY inside /"), false)[0];
    assert_eq!([&followed.name, &followed.text], ["inside", "d/file"]);
    let all = members(&project.copy("COPY . /"), false);
    assert_eq!(
        all.iter()
            .filter(|it| it.header.entry_type().is_symlink())
            .count(),
        3
    );
    assert_eq!(all.len(), 5);
}

#[test]
fn a_file_that_changed_since_the_plan_is_not_read() {
    for change in [
        "echo more >>d/file",
        "rm d/file",
        "mv d ../moved; ln -s ../moved d",
        "rm d/file; mkfifo d/file",
    ] {
        let project = Project::new(&["d/file"]);
        let copy = project.copy("COPY . /");
        project.shell(change);
        let mut out = Vec::new();
        for error in [
            copy.digest().unwrap_err(),
            copy.write_tar(true, &mut out).unwrap_err(),
        ] {
            assert!(
                error
                    .to_string()
                    .contains("Dockerfile:2: `d/file` changed during the build"),
                "{error}"
            );
        }
        assert_eq!(out.len(), 512, "only the directory's header");
    }
}

#[test]
fn a_failed_write_is_not_blamed_on_the_files() {
    let project = Project::new(&["a"]);
    let result = project
        .copy("COPY a /")
        .write_tar(true, &mut [0; 513].as_mut_slice());
    assert!(matches!(result, Err(Error::Output { .. })), "{result:?}");
}

#[test]
fn the_digest_follows_everything_but_times_and_the_contexts_place() {
    let project = Project::new(&["d/a"]);
    let digest = |line: &str| project.copy(line).digest().unwrap();
    let first = digest("COPY d /x");
    let file = File::open(project.path("d/a")).unwrap();
    file.set_modified(UNIX_EPOCH + Duration::from_secs(9))
        .unwrap();
    assert_eq!(digest("\nADD d/ /x"), first);
    assert_eq!(
        Project::new(&["d/a"]).copy("COPY d /x").digest().unwrap(),
        first
    );

    project.shell("tar -cf t d");
    let mut digests = vec![first];
    let lines = [
        "COPY d /y",
        "COPY --chown=u d /x",
        "COPY --chmod=1 d /x",
        "COPY d/a /x",
        "COPY t /x/",
        "ADD t /x/",
    ];
    digests.extend(lines.map(digest));
    file.set_permissions(Permissions::from_mode(0o711)).unwrap();
    for change in [
        "true",
        "printf d/b >d/a",
        "mv d/a d/b",
        "ln -s a d/l",
        "ln -sf c d/l",
        "mkdir d/e",
    ] {
        project.shell(change);
        digests.push(digest("COPY d /x"));
    }
    assert_eq!(
        digests
            .iter()
            .collect::<std::collections::BTreeSet<_>>()
            .len(),
        digests.len()
    );
}

#[test]
fn add_unpacks_what_tar_makes() {
    for options in ["--format=gnu -S", "--format=pax -z"] {
        let project = Project::new(&[&format!("src/d/{}", "n".repeat(150))]);
        project.shell(&format!(
            "ln src/d/n* src/hard; ln -s /etc src/link; truncate -s 70000 src/holes; echo x >>src/holes
             tar {options} --owner=5 --group=3000000 -cf bundle -C src ."
        ));
        let copy = project.copy("ADD bundle /opt/x");
        for Member { header, name, .. } in members(&copy, false) {
            assert_eq!(
                (header.uid().unwrap(), header.gid().unwrap()),
                (5, 3_000_000)
            );
            assert!(name.starts_with("opt/x/") && name.len() > 6, "{name}");
        }
        project.write("../copy.tar", tar_of(&copy, false));
        project.shell("mkdir ../out; tar --no-same-owner -xf ../copy.tar -C ../out; diff -r --no-dereference src ../out/opt/x");
        assert_eq!(
            project
                .path("../out/opt/x/hard")
                .metadata()
                .unwrap()
                .nlink(),
            2
        );
        assert_eq!(
            names(&project.copy("ADD --unpack=false bundle /")),
            "bundle"
        );
    }
}

#[test]
fn add_keeps_an_archives_extended_attributes() {
    let project = Project::new(&[]);
    // The record's length goes from two digits to three among these.
    for length in 74..80 {
        let value = vec![1; length];
        let mut builder = tar::Builder::new(Vec::new());
        builder
            .append_pax_extensions([("SCHILY.xattr.user.a", value.as_slice())])
            .unwrap();
        builder
            .append_path_with_name(project.path(""), "d")
            .unwrap();
        project.write("t", builder.into_inner().unwrap());
        let bytes = tar_of(&project.copy("ADD t /"), true);
        let mut archive = tar::Archive::new(bytes.as_slice());
        let mut entry = archive.entries().unwrap().next().unwrap().unwrap();
        let record = entry
            .pax_extensions()
            .unwrap()
            .unwrap()
            .next()
            .unwrap()
            .unwrap();
        assert_eq!(
            (record.key().unwrap(), record.value_bytes()),
            ("SCHILY.xattr.user.a", value.as_slice())
        );
    }
}

#[test]
fn add_copies_what_is_no_archive_and_refuses_what_it_cannot_unpack() {
    let project = Project::new(&["fake.tar"]);
    project.shell("seq 1000 | gzip >text.gz; head -c 2000 /dev/zero >zeros");
    assert_eq!(
        names(&project.copy("ADD fake.tar text.gz zeros /")),
        "fake.tar text.gz zeros"
    );
    project.write("a.tar.xz", b"\xfd7zXZ\0");
    project.refuses(
        "Dockerfile",
        "FROM a\nADD a.tar.xz /",
        2,
        "compressed with xz",
    );

    let long = vec![b'a'; 2 << 20];
    for (name, kind, size, content, words) in [
        (
            "a/../../b",
            EntryType::Regular,
            0,
            [].as_slice(),
            "has .. in its path",
        ),
        (
            "short",
            EntryType::Regular,
            9,
            b"a",
            "make the archive again",
        ),
        ("huge", EntryType::Regular, 33 << 30, b"", "over 32 GiB"),
        (
            "name",
            EntryType::GNULongName,
            1 << 40,
            &long,
            "a header is over 1 MiB",
        ),
    ] {
        project.write_archive(name, kind, size, content);
        let error = project
            .copy("ADD odd.tar /x")
            .write_tar(true, &mut Vec::new())
            .unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
}
