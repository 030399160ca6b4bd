//! The stock `node` template.

use std::collections::BTreeSet;
use std::fs;
use std::sync::LazyLock;
use std::time::Duration;

use keiki_sandbox::{Build, CellResult, Job, Language, Reason, Snapshot, Template};

use crate::fixture::{eval, home, spawn, succeeded, with_input};
use crate::program::{keiki, run};

crate::tests![
    cells_keep_state_await_and_show_results,
    clones_and_forks_draw_their_own_random_numbers,
    a_file_runs_as_under_node,
];

pub(crate) fn template() -> Template {
    Template::open_or_build(&home(), "node", &Build::unattended()).unwrap()
}

fn warm() -> &'static Snapshot {
    static WARM: LazyLock<Snapshot> = LazyLock::new(|| {
        template()
            .warm(&template().machine(), &Build::unattended())
            .unwrap()
    });
    &WARM
}

fn cells_keep_state_await_and_show_results() {
    assert!(template().has_warm_interpreter() && template().language() == Language::JavaScript);
    let mut sandbox = spawn(warm());
    assert_eq!(
        eval(
            &mut sandbox,
            "const x = await new Promise(done => setTimeout(done, 1, 21)); x * 2"
        ),
        "42"
    );

    let code = "console.log(require('fs').readFileSync(0, 'utf8'))\n!echo child\ndisplay({toHTML: () => '<b>'}); ({x})";
    let id = sandbox.start(&with_input(Job::code(code))).unwrap();
    sandbox.write_input(id, b"typed");
    sandbox.close_input(id);
    let output = succeeded(sandbox.wait(id).unwrap());
    assert_eq!(output.stdout.text(), "typed\nchild\n");
    let [shown, value] = &output.results.cell_results()[..] else {
        panic!("{output:?}")
    };
    assert_eq!(shown.bytes("text/html").unwrap(), b"<b>");
    assert_eq!(value.bytes("application/json").unwrap(), br#"{"x":21}"#);

    let output = sandbox.run(&Job::code("null.field")).unwrap();
    assert!(
        matches!(&output.results.cell_results()[..], [CellResult::Error { name, .. }] if name == "TypeError")
    );
    let mut endless = Job::code("for (;;) {}");
    endless.timeout = Some(Duration::from_millis(500));
    let output = sandbox.run(&endless).unwrap();
    let outcome = &output.outcome;
    assert!(
        outcome.reason == Reason::Timeout && !outcome.interpreter_ended,
        "{outcome:?}: {}",
        output.stderr.text()
    );
    assert_eq!(eval(&mut sandbox, "x"), "21");
}

fn clones_and_forks_draw_their_own_random_numbers() {
    const DRAW: &str = "var c = require('crypto')
        console.log(Math.random(), c.randomUUID(), c.randomBytes(8).toString('hex'), c.randomInt(2 ** 47))";
    let draw = |sandbox: &mut keiki_sandbox::Sandbox| {
        succeeded(sandbox.run(&Job::code(DRAW)).unwrap())
            .stdout
            .text()
    };
    let mut clones = [spawn(warm()), spawn(warm())];
    let mut drawn = Vec::from_iter(clones.iter_mut().map(draw));
    drawn.extend(clones[0].fork(2).unwrap().iter_mut().map(draw));
    drawn.push(draw(&mut clones[0]));
    let distinct = BTreeSet::from_iter(drawn.iter().flat_map(|it| it.split_whitespace()));
    assert_eq!(distinct.len(), 5 * 4, "{drawn:?}");
}

fn a_file_runs_as_under_node() {
    warm();
    let folder = tempfile::tempdir().unwrap();
    let main = "console.log(require('./two-words'), require.main === module, process.argv[2])
        setTimeout(() => { process.exitCode = 3 }, 1)";
    fs::write(folder.path().join("main.js"), main).unwrap();
    fs::write(
        folder.path().join("two-words.js"),
        "module.exports = 'beside'",
    )
    .unwrap();
    let ran = run(keiki(&["--file", "main.js", "--", "word"]).current_dir(&folder));
    assert_eq!(ran, (Some(3), "beside true word\n".into(), String::new()));
}
