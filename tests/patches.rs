//! What comes out of a copied workspace, and what is kept out of it.

use std::fs;

use keiki_sandbox::{Job, WorkspaceMode};
use serde_json::{Value, json};

use crate::fixture::{eval, sh, shell, succeeded};
use crate::program::{assert_refused, keiki, run};
use crate::project::{GIT, attach, on_host, project};

crate::tests![
    git_apply_yields_the_sandboxs_tree,
    a_run_writes_its_patch_and_its_files,
    what_the_guest_puts_in_git_stays_there,
    a_patch_has_what_is_still_in_a_shared_mapping,
    secrets_are_masked_however_the_guest_reaches_them,
    masked_files_are_reported_and_left_out,
];

/// Lists all that git represents of the working directory.
const SURVEY: &str = r#"export LC_ALL=C
find . -type f -print0 | sort -z | xargs -0r cksum
find . -type f -perm -100 | sort; find . -type l -printf '%p -> %l\n' | sort"#;

/// Makes `count` random changes to the working directory.
const SHUFFLE: &str = r#"import os, random, shutil
NAMES = [b'a', b'b', b'c d', b'caf\xe9', b'new\nline', b'"q"\t']
TEXTS = [b'', b'one\ntwo\n', b'one\r\ntwo\r\n', b'caf\xe9', bytes(range(256)), b'one\n' * 50]
def shuffle(seed, count):
    pick = random.Random(seed).choice
    path = lambda: b'/'.join(pick(NAMES) for _ in range(pick([1, 1, 2, 3])))
    def write(mode):
        os.makedirs(os.path.dirname(name := path()) or '.', exist_ok=True)
        with open(name, mode) as file: file.write(pick(TEXTS))
    steps = [lambda: write('wb'), lambda: write('wb'), lambda: write('ab'),
        lambda: os.rename(path(), path()), lambda: os.rename(pick(NAMES), pick(NAMES)),
        lambda: os.remove(path()), lambda: shutil.rmtree(path()), lambda: os.truncate(path(), 3),
        lambda: os.chmod(path(), pick([0o755, 0o744])), lambda: os.symlink(b'/no/where', path())]
    for _ in range(count):
        try: pick(steps)()
        except OSError: pass"#;

fn git_apply_yields_the_sandboxs_tree() {
    let project = project(&[]);
    // Each round starts from the tree that the last one's patch has made.
    for seed in 0..6 {
        let mut sandbox = attach(project.path(), WorkspaceMode::Copy);
        eval(&mut sandbox, &format!("{SHUFFLE}\nshuffle({seed}, 120)"));
        let (tree, patch) = (sh(&mut sandbox, SURVEY), sandbox.patch().unwrap());
        assert!(patch.changes.written.len() > 2, "{:?}", patch.changes);
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, patch.bytes).unwrap();
        let script = format!(
            "find . -mindepth 1 -type d -empty -delete; git apply {:?}\n{SURVEY}",
            file.path()
        );
        assert_eq!(on_host(project.path(), &script), tree, "seed {seed}");
    }
}

fn a_run_writes_its_patch_and_its_files() {
    let project = project(&[
        ("src/a", "a\n"),
        ("old", "old\n"),
        (".gitignore", "*.log\n"),
    ]);
    let in_project = |args: &[&str]| {
        let mut command = keiki(&[&["--workspace", "."], args].concat());
        command.current_dir(project.path());
        command
    };
    let edit = [
        "--",
        "sh",
        "-c",
        "echo b >> src/a; rm old; echo > run.log; exit 3",
    ];
    let (status, stdout, stderr) = run(&mut in_project(
        &[&["--patch", "p", "--output", "out", "--json"][..], &edit].concat(),
    ));
    assert!(
        status == Some(3) && stderr.contains("1 new file that git ignores"),
        "{stderr}"
    );
    let changes = json!({ "written": ["src/a"], "deleted": ["old"], "withheld": {}, "ignored": 1 });
    assert_eq!(
        serde_json::from_str::<Value>(&stdout).unwrap()["changes"],
        changes
    );
    assert_eq!(
        on_host(project.path(), "find out -type f; cat out/src/a src/a"),
        "out/src/a\na\nb\na\n"
    );

    run(&mut in_project(
        &[&["--patch", "p", "--include-ignored"][..], &edit].concat(),
    ));
    assert_eq!(
        on_host(project.path(), "git apply p; ls; cat src/a"),
        "out\np\nrun.log\nsrc\na\nb\n"
    );

    for (args, words) in [
        (&["--patch", "no/such/p"][..], "cannot write the patch"),
        (&["--output", "."], "holds the workspace"),
        (
            &["--patch", "p", "--workspace-mode", "read-only"],
            "need the workspace mode copy",
        ),
    ] {
        assert_refused(
            &mut in_project(&[args, &["--", "echo", "ran"]].concat()),
            words,
        );
    }
}

fn what_the_guest_puts_in_git_stays_there() {
    let project = project(&[("file", "one\n")]);
    on_host(
        project.path(),
        &format!("git init -q; git add .; {GIT} commit -qm first"),
    );
    let mut sandbox = attach(project.path(), WorkspaceMode::Copy);
    let script = "echo two >> file; echo 'touch ran' | tee .git/hooks/post-index-change > .git/hooks/pre-commit
git config core.fsmonitor 'touch ran'; mkdir -p sub/.git/hooks .GIT; touch sub/.git/config .GIT/config";
    sh(&mut sandbox, script);
    let patch = sandbox.patch().unwrap();
    assert_eq!(
        patch.changes.written,
        ["file"].map(std::path::PathBuf::from)
    );
    assert!(!String::from_utf8(patch.bytes).unwrap().contains("touch"));
    assert_eq!(on_host(project.path(), "git status --short"), "");

    let mut through = attach(project.path(), WorkspaceMode::WriteThrough);
    for attempt in [
        "echo > .git/hooks/pre-commit",
        "touch x; mv x .git/config",
        "mv .git/hooks y",
        "git config a.b c",
    ] {
        assert_ne!(
            through.run(&shell(attempt)).unwrap().outcome.status,
            0,
            "{attempt}"
        );
    }
}

fn a_patch_has_what_is_still_in_a_shared_mapping() {
    let project = project(&[("file", "old\n")]);
    let mut sandbox = attach(project.path(), WorkspaceMode::Copy);
    assert_eq!(sandbox.patch().unwrap().bytes, b"");
    eval(
        &mut sandbox,
        "import mmap; file = open('file', 'r+b'); shared = mmap.mmap(file.fileno(), 0); shared[:3] = b'new'",
    );
    assert!(sandbox.patch().unwrap().bytes.ends_with(b"-old\n+new\n"));
}

const SECRETS: [(&str, &str); 8] = [
    (
        ".env",
        "\u{feff}export TOKEN=\"hush-1\r\nhush-2\"\r\nDEBUG=true\r\n",
    ),
    ("app/.env.local", "KEY=hush-3"),
    (".npmrc", "//registry.test/:_authToken=hush-4\n"),
    (".pypirc", "[pypi]\npassword = hush-5\n"),
    (".netrc", "machine a.test login me password hush-6\n"),
    (".git-credentials", "https://me:hush-7@a.test\n"),
    (".ssh/id", "hush-8"),
    ("app/.aws/credentials", "hush-9"),
];

fn secrets_are_masked_however_the_guest_reaches_them() {
    let project = project(&SECRETS);
    on_host(
        project.path(),
        "git init -q; git remote add origin https://me:hush-0@a.test/repo",
    );
    let script = "grep -ra hush .; cat .ssh/id app/.aws/credentials
mv .env moved; ln .npmrc linked; ln -s .netrc pointer; mv app renamed; git add -f .pypirc
echo 3 > /proc/sys/vm/drop_caches; grep -Ra hush .; git -c safe.directory='*' remote -v; cat moved .env";
    for mode in [
        WorkspaceMode::Copy,
        WorkspaceMode::ReadOnly,
        WorkspaceMode::WriteThrough,
    ] {
        let mut sandbox = attach(project.path(), mode);
        let seen = sandbox
            .run(&crate::fixture::as_root(shell(script)))
            .unwrap()
            .stdout
            .text();
        assert!(
            !seen.contains("hush") && seen.contains("a.test/repo"),
            "{mode}: {seen}"
        );
        assert!(seen.contains("DEBUG=true\r\n"), "{mode}: {seen}");
        if mode == WorkspaceMode::Copy {
            assert!(!String::from_utf8_lossy(&sandbox.patch().unwrap().bytes).contains("hush"));
        }
    }
    let mut through = attach(project.path(), WorkspaceMode::WriteThrough);
    assert!(
        !succeeded(through.run(&Job::command(["cat", ".pypirc"])).unwrap())
            .stdout
            .text()
            .contains("hush")
    );
    for attempt in ["echo A=1 >> .env", "rm .env", "touch x; mv x .env"] {
        assert_ne!(
            through.run(&shell(attempt)).unwrap().outcome.status,
            0,
            "{attempt}"
        );
    }
    assert_eq!(
        fs::read_to_string(project.path().join(".env")).unwrap(),
        SECRETS[0].1
    );
}

fn masked_files_are_reported_and_left_out() {
    let project = project(&[
        (".env", "KEY=hush\n"),
        ("t/.env", "KEY=public\n"),
        (".ssh/id", "hush"),
        ("vault", "hush\n"),
    ]);
    on_host(
        project.path(),
        &format!("git init -q; git add t; {GIT} commit -qm first"),
    );
    let with = |args: &[&str]| {
        let script =
            "cat .env t/.env vault .ssh/id 2>&-; echo A=1 >> .env; ln .env twin; echo new > new";
        run(keiki(
            &[
                &["--workspace", ".", "--patch", "p"],
                args,
                &["--", "sh", "-c", script],
            ]
            .concat(),
        )
        .current_dir(project.path()))
    };
    let (_, stdout, stderr) = with(&["--mask", "vault"]);
    assert!(
        !stdout.contains("hush") && stdout.contains("KEY=public"),
        "{stdout}"
    );
    for line in [
        "masked the secrets in /workspace/.env\n",
        "masked the secrets in /workspace/vault\n",
        "did not mask /workspace/t/.env, since git tracks it\n",
        "hid /workspace/.ssh from the guest\n",
        "left out the change to .env: it is masked\n",
        "left out the change to twin: it is masked\n",
    ] {
        assert!(stderr.contains(line), "{line} in {stderr}");
    }
    assert_eq!(
        on_host(project.path(), "grep ^diff p"),
        "diff --git a/new b/new\n"
    );

    assert_eq!(
        with(&["--unmask", ".env"]).1,
        "KEY=hush\nKEY=public\nhush\n"
    );
    let all = with(&["--no-masks"]);
    assert_eq!((&*all.1, &*all.2), ("KEY=hush\nKEY=public\nhush\nhush", ""));
}
