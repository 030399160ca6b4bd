//! Which paths are masked or hidden.

use keiki_masks::{Error, Format, MAX_PATTERN_BYTES, MAX_PATTERN_DEPTH, MAX_PATTERNS, Masks, Rule};
use proptest::prelude::*;

fn components(path: &str) -> Vec<&[u8]> {
    path.split_terminator('/').map(str::as_bytes).collect()
}

/// A trailing slash marks a directory.
fn rule(masks: &Masks, path: &str) -> Option<Rule> {
    masks.rule(&components(path), path.ends_with('/'))
}

fn list(mut masks: Masks, added: &[&str], exempt: &[&str]) -> Masks {
    exempt.iter().for_each(|p| masks.exempt(p).unwrap());
    added.iter().for_each(|p| masks.add(p).unwrap());
    masks
}

#[track_caller]
fn assert_rule(masks: &Masks, paths: &str, expected: Option<Rule>) {
    for path in paths.split_whitespace() {
        assert_eq!(rule(masks, path), expected, "{path}");
    }
}

#[test]
fn the_stock_list_knows_each_format_by_name() {
    for (format, paths) in [
        (
            Format::Env,
            ".env a/.ENV .env.local prod.env .envrc .env.example.com .env~ .env-prod .env_local",
        ),
        (Format::Npmrc, ".npmrc web/.npmrc"),
        (Format::Pypirc, ".pypirc"),
        (Format::Netrc, ".netrc _netrc"),
        (Format::GitCredentials, ".git-credentials"),
        (
            Format::GitConfig,
            ".git/config a/.Git/Config .git/modules/b/c/config",
        ),
        (
            Format::GitConfig,
            ".git/config.worktree .git/worktrees/w/config.worktree",
        ),
    ] {
        assert_rule(&Masks::stock(), paths, Some(Rule::Mask(format)));
        assert_rule(&Masks::none(), paths, None);
    }
    assert_rule(&Masks::stock(), ".ssh/ a/.AWS/ .ssh/id", Some(Rule::Hide));
}

#[test]
fn samples_virtualenvs_and_branches_are_left_alone() {
    let paths = ".env.example .env.local.sample .env.template example.env .env-example .env/ .env/bin/python \
        env .environment config src/config .git/ .git/refs/heads/config \
        .git/modules/a/logs/refs/heads/config";
    assert_rule(&Masks::stock(), paths, None);
}

#[test]
fn patterns_match_as_in_gitignore() {
    for (pattern, matched, unmatched) in [
        ("*.pem", "a.pem b/c.PEM .pem d.pem/", "a.pem.txt"),
        ("/key", "key key/", "a/key"),
        ("./key", "key", "a/key"),
        ("a/*.json", "a/b.json", "b/a/b.json a/b/c.json"),
        ("keys/", "keys/ a/keys/ keys/b", "keys"),
        ("id_?", "id_a id_é", "id_ id_ab"),
        ("**/a/b", "a/b c/a/a/b", "a/c/b"),
        ("a/**/b", "a/b a/c/d/b", "b c/a/b"),
        ("a/**", "a/b a/b/", "a a/"),
        ("*a*b", "ab aaxbb", "aba"),
    ] {
        let masks = list(Masks::none(), &[pattern], &[]);
        for path in matched.split(' ') {
            assert!(rule(&masks, path).is_some(), "{pattern} on {path}");
        }
        assert_rule(&masks, unmatched, None);
    }
}

#[test]
fn an_added_file_is_masked_by_the_format_of_its_name() {
    let masks = list(Masks::none(), &[".*"], &[]);
    assert_rule(&masks, ".env.example", Some(Rule::Mask(Format::Env)));
    assert_rule(&masks, ".gitconfig", Some(Rule::Mask(Format::GitConfig)));
    assert_rule(&masks, ".pgpass", Some(Rule::Mask(Format::Opaque)));
    assert_rule(&masks, ".kube/", Some(Rule::Hide));
}

#[test]
fn an_exemption_wins_except_within_a_hidden_directory() {
    let exempt = ["/fixtures/", "ca.pem", ".aws", ".ssh/config"];
    let masks = list(Masks::stock(), &["*.pem"], &exempt);
    let paths = "fixtures/a/.env fixtures/.ssh/ ca.pem .aws/ .aws/config";
    assert_rule(&masks, paths, None);
    assert_rule(&masks, ".ssh/config", Some(Rule::Hide));
    assert!(list(Masks::none(), &[], &exempt).is_empty());
}

#[test]
fn only_directories_that_a_pattern_passes_through_anchor() {
    let masks = list(Masks::stock(), &["a/b/key", "*.pem"], &["/open/.env"]);
    for path in [
        ".git",
        "c/.git/modules",
        ".git/modules/m",
        "a",
        "a/b",
        "open",
    ] {
        assert!(masks.anchors(&components(path)), "{path}");
    }
    for path in ["src", ".git/objects/ab", "a/c", "c/a"] {
        assert!(!masks.anchors(&components(path)), "{path}");
    }
}

#[test]
fn a_pattern_that_could_not_do_what_it_seems_to_is_refused() {
    let mut masks = Masks::none();
    for pattern in [
        "", "/", ".", "../a", "~/a", "!a", "[ab]", "*.{a,b}", "a\\b", "a\n", " a",
    ] {
        let error = masks.add(pattern).unwrap_err().to_string();
        assert!(error.contains(&format!("{pattern:?}")), "{error}");
    }
    let (long, deep) = (
        "a".repeat(MAX_PATTERN_BYTES),
        "a/".repeat(MAX_PATTERN_DEPTH),
    );
    assert_eq!(masks.add(&format!("{long}a")), Err(Error::TooLong));
    assert_eq!(masks.add(&format!("{deep}a")), Err(Error::TooLong));
    assert!(masks.is_empty());

    let mut masks = list(masks, &[deep.as_str(); MAX_PATTERNS - 1], &[&long]);
    assert_eq!(masks.exempt("a"), Err(Error::TooMany));
    assert_rule(&masks, &deep, Some(Rule::Hide));
}

#[test]
fn a_list_survives_encoding_and_is_checked_when_decoded() {
    assert_eq!(postcard::to_stdvec(&Masks::default()).unwrap().len(), 3);
    let masks = list(Masks::stock(), &["*.pem", "a/b/"], &["ca.pem"]);
    let bytes = postcard::to_stdvec(&masks).unwrap();
    assert_eq!(postcard::from_bytes::<Masks>(&bytes).unwrap(), masks);
    let json = serde_json::to_string(&masks).unwrap();
    assert_eq!(serde_json::from_str::<Masks>(&json).unwrap(), masks);
    for bad in ["\"../a\"", &["\"a\""; MAX_PATTERNS].join(",")] {
        assert!(serde_json::from_str::<Masks>(&json.replace("\"*.pem\"", bad)).is_err());
    }
}

const PATTERN: &str = r"/?((a|b|\*|\*\*|\?|\.env)/){0,2}(a|b|\*b|\*\*|\.env)/?";
const DIRECTORY: &str = r"((a|b|c|\.git|modules)/){1,3}";
const BENEATH: &str = r"((a|b|\.git|modules)/){0,2}(a|b|\.env|\.ssh|config)/?";

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn the_quick_test_misses_nothing(added in PATTERN, parent in DIRECTORY, name in BENEATH) {
        let masks = list(Masks::stock(), &[&added], &[]);
        let path = parent + &name;
        let names = components(&path);
        let (name, parents) = names.split_last().unwrap();
        let is_first = masks.rule(parents, true).is_none() && rule(&masks, &path).is_some();
        prop_assert!(!is_first || masks.may_match(name));
    }

    #[test]
    fn a_rename_between_unanchored_paths_changes_no_rule(
        (added, exempt) in (PATTERN, PATTERN),
        (from, to, beneath) in (DIRECTORY, DIRECTORY, BENEATH),
    ) {
        let masks = list(Masks::stock(), &[&added], &[&exempt]);
        if !masks.anchors(&components(&from)) && !masks.anchors(&components(&to)) {
            prop_assert_eq!(rule(&masks, &(from + &beneath)), rule(&masks, &(to + &beneath)));
        }
    }
}
