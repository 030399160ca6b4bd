//! Looks up stock roots. The end-to-end tests run what is inside them.

use keiki_rootfs::{Error, Memo, STOCK, build_debian, build_stock, stock_key};

use crate::archives::tar;
use crate::rig::{Rig, job};

#[test]
fn an_unknown_name_is_answered_with_the_known_ones() {
    let rig = Rig::new();
    assert_eq!(
        build_stock("../ruby", &rig.store, &job())
            .unwrap_err()
            .to_string(),
        "there is no stock template named \"../ruby\"; keiki has: python, node, browser, base, code-interpreter-v1"
    );
    assert!(!rig.store.directory().exists());
}

#[test]
fn each_stock_root_is_found_again_by_its_own_recipe() {
    let rig = Rig::new();
    // These two have one recipe.
    let layer = |name: &str| {
        vec![
            rig.import(
                &tar()
                    .file(name.replace("code-interpreter-v1", "base"), "")
                    .bytes(),
            )
            .unwrap(),
        ]
    };
    for name in STOCK {
        let (layers, note) = (layer(name), String::new());
        rig.store
            .remember(&stock_key(name).unwrap(), &Memo { layers, note })
            .unwrap();
    }
    for name in STOCK {
        let stock = build_stock(name, &rig.store, &job()).unwrap();
        assert_eq!((stock.layers, &*stock.user), (layer(name), "user"));
    }
}

#[test]
fn a_name_that_apt_or_a_shell_would_take_for_more_is_refused() {
    let rig = Rig::new();
    let packages = [
        "", "-o", "a,b", "a b", "a\nb", "sudo-", "./x.deb", "?all", "Git",
    ];
    let packages = packages.map(|name| ("trixie", name));
    for (suite, name) in packages
        .into_iter()
        .chain([("--help", "git"), ("a/b", "git")])
    {
        let built = build_debian(suite, &["g++".into(), name.into()], &rig.store, &job());
        assert!(matches!(built, Err(Error::BadName { name, .. }) if name != "g++"));
    }
    assert!(!rig.store.directory().exists());
}
