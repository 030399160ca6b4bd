use std::path::Path;
use std::time::Duration;

use super::*;
use crate::{Base, Language, Ready, Start};

fn read(project: &Project, text: &str) -> Recipe {
    project.read_with("r.toml", text, &[]).unwrap()
}

#[test]
fn every_setting_is_read() {
    let project = Project::new(&["vmlinux"]);
    let recipe = read(
        &project,
        r#"base = "python"
        workspace_from = "/testbed"
        language = "javascript"
        preload = ["a", "b"]
        cpus = 2
        memory = "2G"
        disk = 1073741824
        kernel = "vmlinux"
        kernel_args = "loglevel=7"
        start = ["serve", "80"]
        ready = 80
        ready_timeout = 1.5"#,
    );
    assert_eq!(recipe.workspace_from.unwrap(), Path::new("/testbed"));
    assert_eq!(recipe.language, Some(Language::JavaScript));
    assert_eq!(recipe.preload.unwrap(), ["a", "b"]);
    assert_eq!(
        (recipe.cpus, recipe.memory_bytes, recipe.disk_bytes),
        (Some(2), Some(2 << 30), Some(1 << 30))
    );
    assert_eq!(
        (recipe.kernel, recipe.kernel_config),
        (Some(project.path("vmlinux")), None)
    );
    assert_eq!(recipe.kernel_args.unwrap(), "loglevel=7");
    let (argv, timeout) = (
        vec!["serve".into(), "80".into()],
        Duration::from_millis(1500),
    );
    assert_eq!(
        recipe.start,
        Some(Start {
            argv,
            ready: Some(Ready::Port(80)),
            timeout
        })
    );

    let start = read(&project, "base = 'a'\nstart = 'x $y'\nready = ['z']")
        .start
        .unwrap();
    assert_eq!(start.argv, ["/bin/sh", "-c", "x $y"]);
    assert_eq!(start.ready, Some(Ready::Command(vec!["z".into()])));
    assert_eq!(start.timeout, Duration::from_mins(2));
}

#[test]
fn a_language_has_one_name_everywhere() {
    for language in [Language::Python, Language::JavaScript, Language::None] {
        assert_eq!(language.to_string().parse(), Ok(language));
        assert_eq!(
            serde_json::to_value(language).unwrap(),
            language.to_string()
        );
    }
}

#[test]
fn there_are_five_kinds_of_base() {
    let project = Project::new(&["root.tar"]);
    let debian = |suite: Option<&str>, packages: &[&str]| Base::Debian {
        suite: suite.map(String::from),
        packages: packages.iter().map(|name| name.to_string()).collect(),
    };
    for (text, base) in [
        ("base = 'python'", Base::Stock("python".into())),
        ("base = 'python:3'", Base::Image("python:3".into())),
        ("base = 'scratch'", Base::Scratch),
        ("root = 'root.tar'", Base::Root(project.path("root.tar"))),
        ("packages = ['g++']", debian(None, &["g++"])),
        (
            "debian = 'trixie'\npackages = 'gcc'",
            debian(Some("trixie"), &["gcc"]),
        ),
        ("debian = 'trixie'", debian(Some("trixie"), &[])),
    ] {
        assert_eq!(read(&project, text).base, base);
    }
}

#[test]
fn steps_run_as_root_and_keep_their_overrides_to_themselves() {
    let text = r#"base = "python"
        user = "app"
        workdir = "/app"
        env = { Z = "$OLD/z", A = "$Z $$ \\ 'q'${U:-}", N = 3.10 }
        [[steps]]
        copy = ["a", "b*"]
        owner = 1000
        mode = 0o750
        [[steps]]
        run = "first"
        user = "other"
        workdir = "sub"
        env.N = "$N!"
        [[steps]]
        run = ["second", "$A"]"#;
    let base = Settings {
        env: vec!["OLD=o".into()],
        user: "base".into(),
        ..Settings::default()
    };
    let project = Project::new(&["a", "b"]);
    let mut plan = read(&project, text).plan(base).unwrap();
    assert_eq!(
        outline(&plan),
        [
            "@mkdir /app",
            "1000@copy /app",
            "other@mkdir /app/sub",
            "other@/app/sub /bin/sh|-c|first",
            "@/app second|$A"
        ]
    );
    let env = "OLD=o Z=o/z A=o/z $ \\ 'q' N=3.10";
    assert_eq!(environments(&plan), [format!("{env}!"), env.into()]);
    assert_eq!(plan.settings.env.join(" "), env);
    assert_eq!(
        [&plan.settings.user, &plan.settings.workdir],
        ["app", "/app"]
    );
    assert!(plan.steps[3].place.to_string().ends_with("r.toml:10"));
    plan.steps.truncate(2);
    let copy = last_copy(plan);
    assert_eq!(names(&copy), "app/a app/b");
    assert_eq!(members(&copy, false)[0].header.mode().unwrap(), 0o750);
}

#[test]
fn a_dockerfile_comes_before_the_recipe_that_names_it() {
    let project = Project::new(&[]);
    project.write("Dockerfile", "ARG V\nFROM a:$V\nUSER u\nRUN one");
    project.write(
        "r.toml",
        "dockerfile = 'Dockerfile'\ncpus = 2\n[[steps]]\nrun = 'two'",
    );
    let options = ReadOptions {
        build_args: vec![("V".into(), "1".into())],
        ..ReadOptions::default()
    };
    let mut recipe = Recipe::read(&project.path("r.toml"), &options).unwrap();
    assert_eq!(
        (&recipe.base, recipe.cpus),
        (&Base::Image("a:1".into()), Some(2))
    );
    assert_eq!(recipe.context, project.path(""));
    assert_eq!(
        outline(&recipe.plan(Settings::default()).unwrap()),
        ["u@/ /bin/sh|-c|one", "@/ /bin/sh|-c|two"]
    );
    assert!(recipe.base_place().to_string().ends_with("Dockerfile:2"));
    recipe.base = Base::Scratch;
    assert_eq!(recipe.base_place().to_string(), "the command line");
}

#[test]
fn flags_append_instructions_that_are_taken_as_they_are() {
    let project = Project::new(&["[id].js"]);
    let mut recipe = Recipe::stock("python");
    recipe.context = project.path("");
    recipe.env("A", "$B '");
    recipe.user("app");
    recipe.workdir("/$w");
    recipe.run("make");
    recipe.copy(project.path("[id].js").to_str().unwrap(), "");
    let plan = recipe.plan(Settings::default()).unwrap();
    assert_eq!(
        outline(&plan),
        ["@mkdir /$w", "@/$w /bin/sh|-c|make", "@copy /$w"]
    );
    assert_eq!(plan.settings.env, ["A=$B '"]);
    assert_eq!(names(&last_copy(plan)), "$w/[id].js");
    recipe.copy("missing", "/");
    let message = recipe.plan(Settings::default()).unwrap_err().to_string();
    assert!(
        message.starts_with("--copy: there is no `missing`"),
        "{message}"
    );
}

#[test]
fn a_mistake_names_its_line_and_the_fix() {
    let project = Project::new(&["a"]);
    for (text, line, words) in [
        ("cpus = 2", 1, "add base ="),
        ("base = python", 1, "quote"),
        ("base =\u{a0}'a'", 1, "type U+00A0 again"),
        ("base = “a”", 1, "type U+201C again"),
        ("\nroot = 'missing'", 2, "cannot read"),
        ("\ndockerfile = 'missing'", 2, "cannot read"),
        ("packages = [\n'a',\n'b c']", 3, "one name in each string"),
        ("debian = '--hook'", 1, "not a name in Debian"),
    ] {
        project.refuses("r.toml", text, line, words);
    }
    for (text, words) in [
        ("base = 'b'", "duplicate"),
        ("root = 'a'", "remove one"),
        ("debian = 'sid'", "remove one"),
        ("kernel = 'a'\nkernel_config = 'a'", "remove one"),
        ("memroy = '1G'", "did you mean `memory`"),
        ("colour = 1", "use one of base, root"),
        ("run = 'x'", "put [[steps]] on the line above"),
        ("memory = 512", "such as 512M"),
        ("cpus = 0", "from 1 to 32"),
        ("cpus = 33", "from 1 to 32"),
        ("language = 'ruby'", "use one of python, javascript, none"),
        ("language = 'none'\npreload = ['a']", "needs an interpreter"),
        ("workspace_from = 'a'", "absolute path"),
        ("user = ''", "filled in"),
        ("user = true", "a string in quotes"),
        ("user = ['a']", "one value"),
        ("ready = 80", "add start ="),
        ("start = []", "a command, such as"),
        ("start = 'x'\nready = 65536", "a port from 1"),
        ("start = 'x'\nready_timeout = 'soon'", "such as 30s"),
        ("env = ['A=b']", "env = { NAME"),
        ("env.A = 'pa$sword'", "write $$"),
        ("[env]\ncpus = 2", "move it above the header"),
        ("steps = ['make']", "[[steps]], with run"),
        ("[[steps]]", "does nothing"),
        ("[[steps]]\nrnu = 'x'", "did you mean `run`"),
        ("[[steps]]\nrun = 'x'\ncopy = 'a'", "its own [[steps]]"),
        (
            "[[steps]]\nrun = 'x'\nmemory = '1G'",
            "above the first [[steps]]",
        ),
        ("[[steps]]\ncopy = 'a'\nuser = 'x'", "copy, to, owner, mode"),
        ("[[steps]]\ncopy = 'a'\nmode = 'rwx'", "like 755"),
        ("[[steps]]\ncopy = []", "a path"),
        ("[[steps]]\ncopy = '*.c'", "there is no `*.c`"),
        ("[[steps]]\ncopy = '/a'", "leads out of the context"),
    ] {
        project.refuses(
            "r.toml",
            format!("base = 'a'\n{text}"),
            1 + text.lines().count(),
            words,
        );
    }
}
