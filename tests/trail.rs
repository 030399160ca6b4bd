//! What the `keiki` command leaves in the audit log.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::fixture::warm_and_bare;
use crate::program::{KEIKI, run};

crate::tests![a_run_and_a_change_to_its_snapshot_can_be_followed];

fn a_run_and_a_change_to_its_snapshot_can_be_followed() {
    let (home, place) = (warm_and_bare().0, tempfile::tempdir().unwrap());
    let project = place.path().canonicalize().unwrap().join("project");
    fs::create_dir(&project).unwrap();
    fs::write(project.join("job.py"), "open('new', 'w').write('x')").unwrap();
    let keiki = |args: &str| {
        let mut command = Command::new(KEIKI);
        command.args(args.split(' ')).current_dir(place.path());
        let (status, stdout, stderr) = run(command.env("KEIKI_HOME", home.path()));
        assert_eq!(status, Some(0), "{stderr}");
        stdout
    };
    let records = |filter: &str| -> Vec<Value> {
        let lines = keiki(&format!("audit export {filter}"));
        Vec::from_iter(lines.lines().map(|it| serde_json::from_str(it).unwrap()))
    };
    let kinds = |records: &[Value]| Value::from_iter(records.iter().map(|it| it["kind"].clone()));

    let ran = keiki(
        "run --json --template bare --workspace project --allow a.test --save followed \
         --patch fix.patch --output files --file project/job.py -- now",
    );
    let id = serde_json::from_str::<Value>(&ran).unwrap()["run_id"].clone();
    let trail = records(&format!("--run {}", id.as_str().unwrap()));
    assert_eq!(
        kinds(&trail),
        json!(["sandbox", "cell", "exit", "sandbox", "patch", "output"])
    );
    assert_eq!(
        trail[0]["details"],
        json!({
            "action": "created", "from": "bare", "directory": project, "mode": "copy", "mounts": [],
            "network": {"allow": ["a.test"], "secrets": [], "hosts": {}},
        })
    );
    let argv = trail[1]["details"]["argv"]["text"].as_str().unwrap();
    assert!(argv.ends_with("job.py\0now"), "{argv}");
    assert_eq!(trail[3]["details"]["name"], "followed");
    assert_eq!(
        trail[4]["details"]["digest"]["sha256"],
        keiki_toolchain::sha256_file(&place.path().join("fix.patch")).unwrap()
    );

    keiki("file move followed new followed-file");
    let files = records("--kind file");
    let moved = files
        .iter()
        .find(|it| it["details"]["to"] == "followed-file");
    let trail = records(&format!(
        "--run {}",
        moved.unwrap()["run"].as_str().unwrap()
    ));
    assert_eq!(kinds(&trail), json!(["sandbox", "file", "sandbox"]));
    assert_eq!(trail[0]["details"]["from"], "followed");
    keiki("snapshot remove followed");
}
