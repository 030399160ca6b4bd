//! Code in the warm interpreter.

use std::time::Duration;

use keiki_sandbox::{CellResult, Job, Reason};

use crate::fixture::{eval, sandbox, start_until_ready, succeeded, with_input};

crate::tests![
    pandas_is_loaded_before_the_first_cell,
    state_lasts_and_only_a_last_expression_has_a_value,
    a_traceback_shows_only_the_users_frames,
    a_cell_reads_its_input_and_its_children_share_its_output,
    an_interrupt_keeps_the_state,
    the_interpreter_comes_back_after_a_timeout,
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

fn the_interpreter_comes_back_after_a_timeout() {
    let mut sandbox = sandbox();
    let mut job = Job::code("while True: pass");
    job.timeout = Some(Duration::from_millis(200));
    assert_eq!(sandbox.run(&job).unwrap().outcome.reason, Reason::Timeout);
    // Its time does not run while pandas is imported again.
    let mut next = Job::code("1 + 1");
    next.timeout = Some(Duration::from_secs(2));
    assert_eq!(sandbox.run(&next).unwrap().value().unwrap(), "2");
}
