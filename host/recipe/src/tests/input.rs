//! Files as people save them, files past a limit, and files that make no sense.

use std::path::Path;

use super::*;
use crate::copy::Ignore;
use crate::fuzzing;
use crate::limits::{Budget, CONTEXT_DEPTH, FILE_BYTES, INSTRUCTIONS, RULE_BYTES};

/// The first block of code in a language in the manual.
fn example(language: &str) -> &'static str {
    let manual = include_str!("../../../../docs/recipes.md");
    let (_, rest) = manual.split_once(&format!("```{language}\n")).unwrap();
    rest.split_once("```").unwrap().0
}

fn as_saved(text: &str) -> [Vec<u8>; 5] {
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    [
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        windows.into_bytes(),
        text.replace('\n', "\r").into_bytes(),
        text.trim_end().into(),
    ]
}

#[test]
fn the_manuals_examples_read_the_same_however_they_are_saved() {
    let project = Project::new(&["requirements.txt", "src/app.py", "src/app.pyc", "src/.env"]);
    let ignore = example("gitignore");
    for (name, text) in [
        ("r.toml", example("toml")),
        ("Dockerfile", example("dockerfile")),
    ] {
        project.write(".dockerignore", ignore);
        let clean = project.plan(name, text).unwrap();
        let copied = |plan: &Plan| {
            let copies = plan.steps.iter().filter_map(|step| match &step.action {
                Action::Copy(copy) => Some((names(copy), copy.digest().unwrap())),
                _ => None,
            });
            copies.collect::<Vec<_>>()
        };
        let files = copied(&clean);
        assert!(
            files.iter().any(|(names, _)| names == "app/app.py"),
            "{files:?}"
        );
        for (text, ignore) in as_saved(text).into_iter().zip(as_saved(ignore)) {
            project.write(".dockerignore", ignore);
            let plan = project.plan(name, text).unwrap();
            assert_eq!(
                (outline(&plan), copied(&plan)),
                (outline(&clean), files.clone())
            );
            assert_eq!(plan.settings, clean.settings);
        }
    }
}

#[test]
fn another_encoding_is_named_as_the_cause() {
    let project = Project::new(&[]);
    project.refuses(
        "Dockerfile",
        b"FROM a\nENV A=caf\xe9",
        2,
        "save the file as UTF-8",
    );
    project.refuses("r.toml", b"b\0a\0s\0e\0", 1, "save the file as UTF-8");
}

#[test]
fn titles_and_messages_are_short_and_hold_nothing_for_a_terminal() {
    let project = Project::new(&[]);
    let text = format!("\x1b[2J\u{202e}{}", "x".repeat(999));
    let title = project.docker(&format!("RUN {text}")).steps.remove(0).title;
    let message = project.plan("Dockerfile", &text).unwrap_err().to_string();
    for shown in [title, message] {
        assert!(
            shown.contains(r"\u{1b}[2J\u{202e}xx") && shown.len() < 300,
            "{shown}"
        );
    }
}

#[test]
fn each_limit_is_named_when_it_is_passed() {
    let project = Project::new(&[&format!("deep{}/f", "/d".repeat(CONTEXT_DEPTH))]);
    let refuses = |lines: &str, line, words| {
        project.refuses("Dockerfile", format!("FROM a\n{lines}"), line, words)
    };
    refuses(&"#".repeat(FILE_BYTES as usize), 1, "limit of 1 MiB");
    refuses(
        &"RUN x\n".repeat(INSTRUCTIONS),
        INSTRUCTIONS + 1,
        "over 1000 steps",
    );
    let doubling = |times| format!("ENV A=x\n{}", "ENV A=$A$A\n".repeat(times));
    refuses(&doubling(99), 19, "limit of 128 KiB");
    refuses(
        &format!("{}COPY <<E /\n{}\nE", doubling(16), "$A".repeat(2000)),
        19,
        "over 64 MiB",
    );
    refuses(
        &format!("ENV A={}", "${A:-".repeat(9999)),
        2,
        "over 16 deep",
    );
    refuses(
        &format!("RUN {}", "x".repeat(128 << 10)),
        2,
        "limit of 128 KiB",
    );
    refuses("COPY deep /", 2, "over 256 directories deep");
    fs::File::create(project.path("holes"))
        .unwrap()
        .set_len(17 << 30)
        .unwrap();
    refuses("COPY holes /a\nCOPY holes /b", 3, "over 32 GiB");
    let names = format!("COPY many/*{} /", "/x".repeat(2001));
    (0..500).for_each(|number| project.write(&format!("many/{number}"), ""));
    refuses(&names, 2, "over 1000000 files");

    let file = Path::new("rules");
    assert!(Ignore::parse(file, &"x".repeat(RULE_BYTES + 1)).is_err());
    let slow = Ignore::parse(file, &"*a".repeat(50)).unwrap();
    let verdict = slow.judge(Path::new(&"a".repeat(200)), &Budget::new(5000, "spent"));
    assert_eq!(verdict, Err("spent".into()));
}

#[test]
fn a_damaged_file_is_read_or_refused_by_line() {
    let mut archive = tar::Builder::new(Vec::new());
    archive
        .append_path_with_name("Cargo.toml", "n".repeat(120))
        .unwrap();
    let archive = archive.into_inner().unwrap();
    type Check = fn(&[u8]) -> Result<()>;
    let checks: [(Check, &[u8]); 4] = [
        (fuzzing::check_dockerfile, example("dockerfile").as_bytes()),
        (fuzzing::check_toml, example("toml").as_bytes()),
        (fuzzing::check_dockerignore, example("gitignore").as_bytes()),
        (fuzzing::check_archive, &archive),
    ];
    let pieces = [
        "$", "${A", "}", "\"", "'", "\\", "\n", "<<", "[", "]", "*", "#", "%", "/", "é", "=", " ",
        "--", "!",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    for (check, sample) in checks {
        check(sample).unwrap();
        for _ in 0..500 {
            let mut bytes = sample.to_vec();
            for _ in 0..random.usize(1..4) {
                let at = random.usize(..bytes.len());
                bytes.splice(
                    at..at + random.usize(..2),
                    random.choice(pieces).unwrap().bytes(),
                );
            }
            if let Err(error) = check(&bytes) {
                assert!(error.to_string().starts_with("input:"), "{error}");
            }
        }
    }
}
