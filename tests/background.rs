//! Commands that run on with nobody reading them.

use std::fs;
use std::process::{Command, Stdio};

use keiki_sandbox::{Event, Job};

use crate::fixture::{sandbox, sh, shell, start_until_ready, warm_and_bare, with_input};
use crate::program::{KEIKI, assert_refused, run};

crate::tests![
    a_command_is_listed_signalled_and_attached_to_again_in_a_fork_too,
    a_chatty_command_never_blocks_and_its_last_words_are_kept,
    the_command_line_reaches_a_snapshots_processes_and_files,
];

fn a_command_is_listed_signalled_and_attached_to_again_in_a_fork_too() {
    let mut sandbox = sandbox();
    let script = "trap 'echo signalled; touch /tmp/heard' USR1; echo ready
        until read -r line; do :; done; echo $line";
    let id = start_until_ready(&mut sandbox, &with_input(shell(script)));
    assert_eq!(sandbox.detach(id).unwrap(), []);
    let [process] = &sandbox.processes().unwrap()[..] else {
        panic!()
    };
    assert_eq!((process.id, &process.outcome), (id, &None));
    assert_eq!(process.command, ["sh", "-c", script]);
    assert_eq!(
        sh(&mut sandbox, &format!("cat /proc/{}/comm", process.pid)),
        "sh\n"
    );

    sandbox.signal(id, libc::SIGUSR1).unwrap();
    sh(&mut sandbox, "until [ -e /tmp/heard ]; do sleep 0.05; done");
    let fork = sandbox.fork(1).unwrap().remove(0);
    for (mut copy, line) in [(fork, "fork\n"), (sandbox, "source\n")] {
        copy.attach(id).unwrap();
        copy.write_input(id, line.as_bytes());
        assert_eq!(
            copy.wait(id).unwrap().stdout.text(),
            format!("signalled\n{line}")
        );
        assert!(copy.processes().unwrap().is_empty() && copy.attach(id).is_err());
    }
}

fn a_chatty_command_never_blocks_and_its_last_words_are_kept() {
    let mut sandbox = sandbox();
    let id = (sandbox.start_in_background(&shell("head -c 5000000 /dev/zero; echo last; exit 4")))
        .unwrap();
    while sandbox.processes().unwrap()[0].outcome.is_none() {}
    sandbox.attach(id).unwrap();
    let output = sandbox.wait(id).unwrap();
    assert_eq!(
        (output.outcome.status, output.stdout.bytes.len()),
        (4, 256 << 10)
    );
    assert!(output.stdout.bytes.ends_with(b"\0last\n"));

    let missing = sandbox.start_in_background(&Job::command(["missing"]));
    assert!(
        missing
            .unwrap_err()
            .to_string()
            .contains("cannot run missing")
    );

    // One that has ended before it is detached has lost nothing.
    let id = sandbox.start(&shell("echo early")).unwrap();
    while !sandbox.processes().unwrap().is_empty() {}
    let [Event::Output(_, _, said), Event::Finished(..)] = &sandbox.detach(id).unwrap()[..] else {
        panic!()
    };
    assert_eq!(said, b"early\n");
}

fn the_command_line_reaches_a_snapshots_processes_and_files() {
    let (home, _) = warm_and_bare();
    let keiki = |line: &str| {
        let mut command = Command::new(KEIKI);
        command
            .args(line.split(' '))
            .env("KEIKI_HOME", home.path())
            .stdin(Stdio::null());
        command
    };
    let says = |command: &mut Command| {
        let (status, stdout, stderr) = run(command);
        assert_eq!(status, Some(0), "{stderr}");
        stdout
    };
    let script = "trap 'cat /tmp/b/moved; exit 0' TERM; while :; do sleep 0.1; done";
    let id = says(keiki("run --template bare --detach --save s -- sh -c").arg(script));
    let id = id.trim();
    assert!(says(&mut keiki("process list s")).contains("running  sh -c trap"));

    let input = home.path().join("input");
    fs::write(&input, "contents\n").unwrap();
    says(keiki("file write s /tmp/a/new").stdin(fs::File::open(input).unwrap()));
    says(&mut keiki("file move s /tmp/a/new /tmp/b/moved"));
    says(&mut keiki("file remove s /tmp/a"));
    assert_eq!(says(&mut keiki("file read s /tmp/b/moved")), "contents\n");
    assert!(says(&mut keiki("file stat s /tmp/b/moved")).contains("\"bytes\": 9"));
    let listed = says(&mut keiki("file list --recursive s /tmp"));
    assert_eq!(
        Vec::from_iter(listed.lines().flat_map(|it| it.rsplit(' ').next())),
        ["/tmp/b", "/tmp/b/moved"]
    );
    assert_refused(&mut keiki("file read s /etc/shadow"), "Permission denied");

    says(&mut keiki(&format!("process signal s {id} term")));
    assert_eq!(
        says(&mut keiki(&format!("run --from s --attach {id}"))),
        "contents\n"
    );
    assert_refused(
        &mut keiki("process signal s 999"),
        "there is no command 999",
    );

    // It removes the directory once somebody is watching that.
    let script = "until grep -qs ^inotify /proc/[0-9]*/fdinfo/*; do sleep 0.1; done; rmdir /tmp/w";
    says(&mut keiki("run --from s --save w -- mkdir /tmp/w"));
    says(keiki("run --from w --detach --save w -- sh -c").arg(script));
    let changes = says(&mut keiki("file watch w /tmp/w"));
    assert!(
        changes.ends_with("{\"change\":\"removed\",\"path\":\"/tmp/w\"}\n"),
        "{changes}"
    );
}
