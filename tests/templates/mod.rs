//! Building templates from images and recipes, moving them, and freeing their space.

mod lab;

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::Stdio;

use keiki_sandbox::recipe::Base;
use keiki_sandbox::{Build, Options, Recipe, Template};
use rustix::process::{Pid, Signal, kill_process};

pub(crate) use self::lab::images;
use self::lab::{Lab, Registry, succeed};
use crate::fixture::{sh, spawn};
use crate::program::{Exits, assert_refused, parent, run, summary};

crate::tests![
    an_image_with_musl_and_no_shell_runs_as_its_config_says,
    a_dockerfiles_steps_run_in_a_guest_and_are_cached,
    a_failed_or_interrupted_build_leaves_the_old_template,
    a_server_is_frozen_ready_and_travels_through_a_registry,
    warm_snapshots_keep_to_their_budget_and_prune_spares_what_is_used,
];

const LAYERS: &str = "cache/images/layers";

fn an_image_with_musl_and_no_shell_runs_as_its_config_says() {
    let lab = Lab::new();
    let probe = |more: &str| {
        succeed(&mut lab.keiki(&format!("run --image oci:images/layout:musl{more}"))).0
    };
    assert_eq!(probe(""), "1234:5678 /srv/not-made-yet /opt/bin default\n");
    assert_eq!(
        probe(" --workspace . -- own words"),
        "1234:5678 /workspace /opt/bin own words\n"
    );
    let fill = "run --image oci:images/layout:shell --disk 16M --save full -- dd if=/dev/zero of=/fill bs=1M";
    assert!(run(&mut lab.keiki(fill)).2.contains("No space left"));
    assert!(
        succeed(&mut lab.keiki("run --from full -- du -m /fill"))
            .0
            .starts_with('1')
    );
    let (status, _, stderr) = run(&mut lab.keiki("run --image oci:images/layout:musl --code 1"));
    assert!(
        status == Some(127) && stderr.contains("cannot run python3"),
        "{stderr}"
    );
    assert_refused(
        &mut lab.keiki("run --image oci:images/layout:other -- true"),
        "other",
    );
}

const DOCKERFILE: &str = r#"FROM scratch
ADD shell.tar.gz /
ARG WORD=unset
ENV GREETING="good $WORD"
COPY --chown=app src /app/
RUN grep -q localhost /etc/hosts && hostname >/built-on && echo kept >/tmp/file && head -c 8 /dev/urandom | md5sum >/stamp \
    && rm -r /old/deleted /old/opaque && mkdir /old/opaque && mv /old/renamed /old/new \
    && ln /app/a /app/linked && chmod 4750 /app/a && ln -s ./odd//target/ /link \
    && mkfifo /fifo && (sleep 1000 &)
USER app
WORKDIR /app
CMD ["cat", "a"]
"#;

fn a_dockerfiles_steps_run_in_a_guest_and_are_cached() {
    let lab = Lab::new();
    fs::copy(images().join("shell.tar.gz"), lab.path("shell.tar.gz")).unwrap();
    lab.write("Dockerfile", DOCKERFILE);
    lab.write(".dockerignore", "**/ignored");
    lab.write("src/a", "first\n");
    lab.write("src/ignored", "");
    let build = |name: &str| {
        lab.keiki(&format!(
            "template build {name} -f Dockerfile --build-arg WORD=day --memory 128M"
        ))
    };
    // Two at once, of the same steps.
    let both = ["one", "two"].map(|name| {
        build(name)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    });
    for build in both {
        let (status, _, stderr) = summary(build.wait_with_output().unwrap());
        assert_eq!(status, Some(0), "{stderr}");
    }
    assert_eq!(succeed(&mut lab.keiki("run --template two")).0, "first\n");

    let open = |name| Template::open(&lab.home, name).unwrap();
    let mut sandbox = spawn(
        &open("one")
            .warm(&open("one").machine(), &Build::unattended())
            .unwrap(),
    );
    let script = "echo $(id -u) $PWD $GREETING $WORD; cat /built-on /tmp/file; find /old . | sort | xargs
        stat -c '%u:%g %a %h' . a; [ a -ef linked ] && [ -p /fifo ] && [ -p /added-fifo ] && readlink /link; touch /workspace/own";
    let expected = "70000 /app good day\nkeiki\nkept\n. ./a ./linked /old /old/new /old/new/inner /old/opaque\n\
        70000:70000 755 2\n70000:70000 4750 2\n./odd//target/\n";
    assert_eq!(sh(&mut sandbox, script), expected);

    // With every step cached, no machine is needed. A step that ran again would have a new stamp.
    let mut options = keiki_sandbox::recipe::ReadOptions::default();
    options.build_args.push(("WORD".into(), "day".into()));
    let image = || {
        let recipe = Recipe::read(&lab.path("Dockerfile"), &options).unwrap();
        Template::build(&lab.home, "three", &recipe, &Build::unattended())
            .unwrap()
            .image_id()
    };
    let (before, layers) = (image(), lab.count(LAYERS));
    lab.write("src/a", "first\n");
    assert_eq!((image(), lab.count(LAYERS)), (before.clone(), layers));
    lab.write("src/a", "second\n");
    assert_ne!(image(), before);
    assert_eq!(
        lab.count(LAYERS),
        layers + 2,
        "the first step's layer is shared"
    );
}

fn a_failed_or_interrupted_build_leaves_the_old_template() {
    let lab = Lab::new();
    succeed(
        &mut lab.keiki("template build own --root images/shell.tar.gz --memory 128M -e AGE=old"),
    );
    let manifest = || fs::read(lab.home.path().join("templates/own.json")).unwrap();
    let (before, mut rebuild) = (manifest(), lab.keiki("template build own -f own.toml"));
    let recipe = |rest: &str| {
        lab.write(
            "own.toml",
            &format!("root = 'images/shell.tar.gz'\nmemory = '128M'\n{rest}"),
        )
    };
    for (rest, words) in [
        ("memmory = '1G'", &["own.toml:3", "memmory"][..]),
        (
            "[[steps]]\nrun = 'printf \"no\\033[2J luck\"; exit 9'",
            &["own.toml:", "status 9", "| no\\u{1b}[2J luck"],
        ),
        (
            "start = 'echo slow; sleep 1000'\nready = 80\nready_timeout = '1s'",
            &["not ready within 1 s", "port 80"],
        ),
        ("user = 'stranger'", &["no user \"stranger\""]),
    ] {
        recipe(rest);
        let (status, _, stderr) = run(&mut rebuild);
        assert!(
            status == Some(125) && words.iter().all(|it| stderr.contains(it)),
            "{stderr}"
        );
    }

    recipe("[[steps]]\nrun = 'sleep 1000'");
    let mut child = rebuild.stderr(Stdio::piped()).spawn().unwrap();
    let mut notices = BufReader::new(child.stderr.take().unwrap()).lines();
    notices
        .find(|it| it.as_ref().unwrap().contains("step 1 of 1"))
        .unwrap()
        .unwrap();
    assert_refused(&mut lab.keiki("template prune"), "build");
    kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(130));
    assert_eq!(manifest(), before);
    assert_eq!(
        succeed(lab.keiki("run --template own -- sh -c").arg("echo $AGE")).0,
        "old\n"
    );
}

fn a_server_is_frozen_ready_and_travels_through_a_registry() {
    let (lab, far) = (Lab::new(), Lab::new());
    lab.write("site/index.html", "frozen page");
    // The files lie where the workspace will, and the server starts among them.
    let line = "template build web --base oci:images/layout:shell --copy site:/workspace/site --workspace-from /workspace/site --memory 128M --ready 8080 --start";
    succeed(
        lab.keiki(line)
            .arg("sleep 1; exec httpd -f -p 8080 -h /workspace/site"),
    );

    let registry = Registry::start(&lab);
    let reference = format!("{}/team/web:v1", registry.address);
    assert!(
        succeed(&mut lab.keiki(&format!("template push web {reference}")))
            .0
            .starts_with("sha256:")
    );
    succeed(&mut far.keiki(&format!("template pull {reference} pulled")));
    assert_refused(
        &mut far.keiki(&format!("template pull {reference}x other")),
        "v1x",
    );
    drop(registry);
    // Once it has been fetched, the registry is not needed.
    let recipe = Recipe::new(Base::Image(reference));
    let again = Template::build(&far.home, "again", &recipe, &Build::unattended()).unwrap();

    let pulled = Template::open(&far.home, "pulled").unwrap();
    assert_eq!(
        [pulled.image_id(), again.image_id()],
        [(); 2].map(|()| Template::open(&lab.home, "web").unwrap().image_id())
    );
    assert_eq!(pulled.machine().memory_bytes, 128 << 20);
    let mut sandbox = spawn(
        &pulled
            .warm(&pulled.machine(), &Build::unattended())
            .unwrap(),
    );
    let (mut stream, mut page) = (sandbox.connect_to_port(8080).unwrap(), String::new());
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    stream.read_to_string(&mut page).unwrap();
    assert!(page.ends_with("frozen page"), "{page}");
    assert_eq!(sandbox.processes().unwrap().len(), 1);
    assert_eq!(
        sh(&mut sandbox, "cat index.html; rm index.html"),
        "frozen page"
    );
    assert_eq!(sandbox.patch().unwrap().changes.deleted.len(), 1);
}

fn warm_snapshots_keep_to_their_budget_and_prune_spares_what_is_used() {
    let (lab, build) = (Lab::new(), Build::unattended());
    let make = |name, base: Base| {
        let mut recipe = Recipe::new(base);
        (recipe.context, recipe.memory_bytes) = (lab.path(""), Some(128 << 20));
        // Too little for two.
        let template = Template::build(
            &lab.home.clone().with_warm_budget(1 << 20),
            name,
            &recipe,
            &build,
        )
        .unwrap();
        template.store().unwrap();
        template.warm(&template.machine(), &build).unwrap()
    };
    let mut sandbox = spawn(&make(
        "shell",
        Base::Image("oci:images/layout:shell".into()),
    ));
    let musl = spawn(&make("musl", Base::Image("oci:images/layout:musl".into())));
    let users = Exits::new([parent(musl.pid())]);
    drop(musl);
    users.wait();
    assert_eq!((lab.count("warm/shell"), lab.count("warm/musl")), (0, 1));
    sh(&mut sandbox, "echo outlived >/tmp/file");
    sandbox.save_as("kept").unwrap();

    // The snapshot still needs the image that its template no longer has.
    let recipe = Recipe::new(Base::Scratch);
    Template::build(&lab.home, "shell", &recipe, &build)
        .unwrap()
        .store()
        .unwrap();
    assert_eq!(lab.home.prune().unwrap().layers, 0);
    // So does the sandbox, which could be saved again.
    keiki_sandbox::Snapshot::remove(&lab.home, "kept").unwrap();
    assert_eq!(lab.home.prune().unwrap().layers, 0);
    sandbox.save_as("kept").unwrap();
    sandbox.close();
    succeed(&mut lab.keiki("template rm musl"));
    assert!(
        succeed(&mut lab.keiki("template prune"))
            .1
            .contains("layers: 1,")
    );
    let resumed = keiki_sandbox::Snapshot::named(&lab.home, "kept").unwrap();
    assert_eq!(
        sh(
            &mut resumed.spawn(&Options::default()).unwrap(),
            "cat /tmp/file"
        ),
        "outlived\n"
    );
}
