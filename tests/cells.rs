//! Code in the warm interpreter.

use std::time::Duration;

use keiki_sandbox::{Build, CellResult, Event, Job, Reason, Stream};

use crate::fixture::{
    eval, sandbox, sh, spawn, start_until_ready, succeeded, warm_and_bare, with_input,
};
use crate::program::{keiki, run};

crate::tests![
    pandas_is_loaded_before_the_first_cell,
    state_lasts_and_only_a_last_expression_has_a_value,
    a_traceback_shows_only_the_users_frames,
    a_cell_reads_its_input_and_its_children_share_its_output,
    an_interrupt_keeps_the_state,
    a_timeout_keeps_the_state_and_a_crash_is_reported,
    contexts_have_their_own_variables_and_turns,
    output_and_displays_stream_in_order,
    a_file_outside_the_workspace_has_arguments_and_its_modules,
];

fn pandas_is_loaded_before_the_first_cell() {
    assert_eq!(
        eval(&mut sandbox(), "import sys; 'pandas' in sys.modules"),
        "True"
    );
}

fn state_lasts_and_only_a_last_expression_has_a_value() {
    let mut sandbox = sandbox();
    assert_eq!(eval(&mut sandbox, "x = 20"), "");
    assert_eq!(eval(&mut sandbox, "x += 1\n1000\nx * 2"), "42");
    assert_eq!(eval(&mut sandbox, "x;"), "");
    assert_eq!(eval(&mut sandbox, "'é' * 2"), "'éé'");
    assert_eq!(
        sandbox
            .run(&Job::code("raise SystemExit(7)"))
            .unwrap()
            .outcome
            .status,
        7
    );
    assert_eq!(eval(&mut sandbox, "x"), "21");
}

fn a_traceback_shows_only_the_users_frames() {
    let output = sandbox()
        .run(&Job::code("def half(n):\n    return n / 0\nhalf(4)"))
        .unwrap();
    let shown = output.stderr.text();
    assert_eq!(output.outcome.status, 1);
    assert!(
        shown.contains("return n / 0") && !shown.contains("keiki"),
        "{shown}"
    );
    assert_eq!(shown.matches("File ").count(), 2, "{shown}");
    let [CellResult::Error { name, .. }] = &output.results.cell_results()[..] else {
        panic!("{output:?}");
    };
    assert_eq!(name, "ZeroDivisionError");
}

fn a_cell_reads_its_input_and_its_children_share_its_output() {
    let mut sandbox = sandbox();
    let job = with_input(Job::code(
        "import os\nprint(input().upper())\nos.system('echo child')",
    ));
    let id = sandbox.start(&job).unwrap();
    sandbox.write_input(id, b"quiet\n");
    assert_eq!(
        succeeded(sandbox.wait(id).unwrap()).stdout.text(),
        "QUIET\nchild\n"
    );
}

fn an_interrupt_keeps_the_state() {
    let mut sandbox = sandbox();
    let id = start_until_ready(
        &mut sandbox,
        &Job::code("kept = 5\nprint('ready')\nwhile True: pass"),
    );
    sandbox.signal(id, 2).unwrap();
    assert_eq!(sandbox.wait(id).unwrap().outcome.status, 130);
    assert_eq!(eval(&mut sandbox, "kept"), "5");
}

fn a_timeout_keeps_the_state_and_a_crash_is_reported() {
    let mut sandbox = sandbox();
    let timed = |code: &str, seconds| {
        let mut job = Job::code(code);
        job.timeout = Some(Duration::from_secs(seconds));
        job
    };
    eval(&mut sandbox, "kept = 5");
    let outcome = sandbox.run(&timed("while True: pass", 1)).unwrap().outcome;
    assert_eq!(
        (outcome.reason, outcome.status, outcome.interpreter_ended),
        (Reason::Timeout, 124, false)
    );
    assert_eq!(eval(&mut sandbox, "kept"), "5");

    eval(
        &mut sandbox,
        "import signal; _ = signal.signal(2, signal.SIG_IGN)",
    );
    let outcome = sandbox.run(&timed("while True: pass", 1)).unwrap().outcome;
    assert_eq!(
        (outcome.reason, outcome.interpreter_ended),
        (Reason::Timeout, true)
    );
    // Its time does not run while the new interpreter starts, which here takes longer than that.
    let slow_start =
        "echo 'import time; time.sleep(11)' > $(python3 -m site --user-site)/usercustomize.py";
    sh(&mut sandbox, slow_start);
    assert_eq!(
        sandbox
            .run(&timed("'kept' in dir()", 10))
            .unwrap()
            .value()
            .unwrap(),
        "False"
    );
    let outcome = sandbox
        .run(&Job::code("import os; os.abort()"))
        .unwrap()
        .outcome;
    assert_eq!(
        (outcome.reason, outcome.status, outcome.interpreter_ended),
        (Reason::Signal, 134, true)
    );
}

fn contexts_have_their_own_variables_and_turns() {
    let (_home, template) = warm_and_bare();
    let mut sandbox = spawn(
        &template
            .warm(&template.machine(), &Build::unattended())
            .unwrap(),
    );
    let named = |code: &str| {
        let mut job = Job::code(code);
        job.context = Some("other".into());
        job
    };
    let busy = start_until_ready(
        &mut sandbox,
        &with_input(Job::code("x = 1; print('ready'); input(), x")),
    );
    let pid = sandbox
        .run(&named("import os; x = 2; os.getpid()"))
        .unwrap()
        .value()
        .unwrap();
    sandbox.write_input(busy, b"go\nleft unread\n");
    assert_eq!(sandbox.wait(busy).unwrap().value().unwrap(), "('go', 1)");
    assert_eq!(eval(&mut sandbox, "import sys; sys.stdin.read()"), "''");
    assert_eq!(sandbox.run(&named("x")).unwrap().value().unwrap(), "2");

    sh(
        &mut sandbox,
        &format!("kill -9 {pid}; while [ -e /proc/{pid} ]; do sleep 0.05; done"),
    );
    let output = sandbox.run(&named("'x' in dir()")).unwrap();
    assert!(output.outcome.interpreter_restarted && output.value().unwrap() == "False");

    let [first, other] = &sandbox.contexts().unwrap()[..] else {
        panic!()
    };
    assert_eq!((&*first.name, &*other.name), ("", "other"));
    let stuck = sandbox.start(&named("while True: pass")).unwrap();
    sandbox.end_context(other).unwrap();
    assert!(sandbox.wait(stuck).unwrap().outcome.interpreter_ended);
    assert_eq!(
        (sandbox.contexts().unwrap().len(), eval(&mut sandbox, "x")),
        (1, "1".into())
    );
}

fn output_and_displays_stream_in_order() {
    let mut sandbox = sandbox();
    let code = "import asyncio, ctypes, sys
print('python')
ctypes.CDLL(None).puts(b'c')
!echo shell
print('error', file=sys.stderr)
display({'text/plain': 'shown'}, raw=True)
print(await asyncio.sleep(0, 'awaited'))
input()
pandas.DataFrame({'a': [1]})";
    let (id, mut seen) = (
        sandbox.start(&with_input(Job::code(code))).unwrap(),
        String::new(),
    );
    while !seen.ends_with("awaited\n") {
        match sandbox.next_event(None, &[]).unwrap().unwrap() {
            Event::Output(_, Stream::Results, _) => seen += "display\n",
            Event::Output(_, _, bytes) => seen += &String::from_utf8(bytes).unwrap(),
            other => panic!("{other:?}: {seen}"),
        }
    }
    assert_eq!(seen, "python\nc\nshell\nerror\ndisplay\nawaited\n");
    sandbox.write_input(id, b"\n");
    let table = succeeded(sandbox.wait(id).unwrap())
        .results
        .cell_results()
        .remove(0);
    assert!(
        String::from_utf8(table.bytes("text/html").unwrap())
            .unwrap()
            .contains("<table")
    );
}

fn a_file_outside_the_workspace_has_arguments_and_its_modules() {
    let folder = tempfile::tempdir().unwrap();
    let main = "import os, sys, helper
print(__name__, sys.argv[1:], helper.WORD, sorted(it for it in os.listdir(sys.path[0]) if '.' in it))
sys.exit(4)";
    for (name, text) in [
        ("main.py", main),
        ("helper.py", "WORD = 'hi'"),
        ("secret.py", ""),
    ] {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    let ran = run(keiki(&["--file", "main.py", "--", "-a", "b c"]).current_dir(&folder));
    assert_eq!(
        ran,
        (
            Some(4),
            "__main__ ['-a', 'b c'] hi ['helper.py', 'main.py']\n".into(),
            String::new()
        )
    );
}
