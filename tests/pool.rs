//! Clones that are made before they are asked for.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;

use keiki_sandbox::{Build, Home, Options, Pool, Recipe, Template, TemplatePool, WorkspaceMode};
use rustix::process::{Pid, Signal, kill_process};

use crate::fixture::{eval, hot, sh};
use crate::program::Exits;

crate::tests![
    each_clone_is_handed_out_once_and_replaced,
    the_workspace_is_bound_at_the_claim,
    an_empty_pool_gives_a_cold_clone,
    a_clone_that_died_waiting_is_passed_over,
    a_bad_workspace_costs_the_pool_nothing,
    a_templates_pool_follows_its_rebuild,
    sandboxes_outlive_their_thread_and_their_launcher,
];

fn full(size: usize) -> Pool {
    let pool = Pool::new(hot().clone(), size).unwrap();
    pool.wait_until_full().unwrap();
    pool
}

fn each_clone_is_handed_out_once_and_replaced() {
    let (pool, mut seen) = (full(2), HashSet::new());
    for _ in 0..5 {
        pool.wait_until_full().unwrap();
        let waiting = pool.ready_pids();
        let mut sandbox = pool.claim(&Options::default()).unwrap();
        assert_eq!((sandbox.pid(), waiting.len()), (waiting[0], 2));
        assert_eq!(
            eval(&mut sandbox, "[name for name in dir() if name[0] != '_']"),
            "['numpy', 'pandas']"
        );
        assert!(seen.insert(eval(&mut sandbox, "mark = 1; numpy.random.rand()")));
    }
}

fn the_workspace_is_bound_at_the_claim() {
    let pool = full(3);
    let waiting = pool.ready_pids();
    for (mode, outcome) in [
        (WorkspaceMode::Copy, "written"),
        (WorkspaceMode::ReadOnly, "refused"),
        (WorkspaceMode::WriteThrough, "written"),
    ] {
        let project = tempfile::tempdir().unwrap();
        fs::write(project.path().join("mode"), format!("{mode}\n")).unwrap();
        let mut options = Options::default();
        (options.workspace, options.workspace_mode) = (Some(project.path().into()), mode);
        let mut sandbox = pool.claim(&options).unwrap();
        assert!(waiting.contains(&sandbox.pid()));
        let said = sh(
            &mut sandbox,
            "cat mode; touch new && echo written || echo refused",
        );
        assert_eq!(said, format!("{mode}\n{outcome}\n"));
        let owner = |name| Some(project.path().join(name).metadata().ok()?.uid());
        assert_eq!(
            owner("new"),
            owner("mode").filter(|_| mode == WorkspaceMode::WriteThrough)
        );
    }
}

fn an_empty_pool_gives_a_cold_clone() {
    let mut sandbox = full(0).claim(&Options::default()).unwrap();
    assert_eq!(eval(&mut sandbox, "6 * 7"), "42");
}

fn a_clone_that_died_waiting_is_passed_over() {
    let pool = full(2);
    let waiting = pool.ready_pids();
    let victim = Pid::from_raw(waiting[0]).unwrap();
    let exit = Exits::new([victim]);
    kill_process(victim, Signal::KILL).unwrap();
    exit.wait();
    let mut sandbox = pool.claim(&Options::default()).unwrap();
    assert_eq!(
        (eval(&mut sandbox, "6 * 7"), sandbox.pid()),
        ("42".into(), waiting[1])
    );
}

fn a_bad_workspace_costs_the_pool_nothing() {
    let (pool, parent) = (full(1), tempfile::tempdir().unwrap());
    let waiting = pool.ready_pids();
    let mut options = Options::default();
    options.workspace = Some(parent.path().join("missing"));
    let refusal = pool.claim(&options).err().unwrap();
    assert!(refusal.to_string().contains("missing"), "{refusal}");
    assert_eq!(pool.ready_pids(), waiting);
}

fn sandboxes_outlive_their_thread_and_their_launcher() {
    let retired = std::thread::spawn(|| {
        let snapshot = crate::fixture::load();
        let pool = Pool::new(snapshot.clone(), 1).unwrap();
        pool.wait_until_full().unwrap();
        (crate::fixture::spawn(&snapshot), snapshot, pool)
    });
    let (mut idle, snapshot, pool) = retired.join().unwrap();
    assert_eq!(eval(&mut idle, "kept = 42; kept"), "42");

    let launcher = crate::program::parent(idle.pid());
    let exits = Exits::new([launcher]);
    kill_process(launcher, Signal::KILL).unwrap();
    exits.wait();
    assert_eq!(eval(&mut idle, "kept"), "42");
    let mut claimed = pool.claim(&Options::default()).unwrap();
    assert_eq!(eval(&mut claimed, "6 * 7"), "42");
    pool.wait_until_full().unwrap();
    assert_eq!(eval(&mut crate::fixture::spawn(&snapshot), "6 * 7"), "42");
}

fn a_templates_pool_follows_its_rebuild() {
    let (directory, _) = crate::fixture::warm_and_bare();
    let home = Home::new(directory.path()).unwrap();
    let pool = TemplatePool::new(&home, "bare", 1).unwrap();
    let has_it = || {
        pool.pool().unwrap().wait_until_full().unwrap();
        let mut sandbox = pool.claim(&Options::default()).unwrap();
        eval(&mut sandbox, "import sys; 'colorsys' in sys.modules")
    };
    assert_eq!(has_it(), "False");

    let mut recipe = Recipe::stock("python");
    (recipe.preload, recipe.memory_bytes) = (Some(vec!["colorsys".into()]), Some(128 << 20));
    let rebuilt = Template::build(&home, "bare", &recipe, &Build::unattended()).unwrap();
    rebuilt.store().unwrap();
    assert_eq!(has_it(), "True");
}
