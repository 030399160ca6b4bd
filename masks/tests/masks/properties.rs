//! Secrets planted in every layout and encoding, and input that is no format at all.

use keiki_masks::Format;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

/// Entries of each format, with `§` for a secret.
const ENV: &[&str] = &[
    "A=§",
    "export db_pass = § # note",
    "A: §",
    "A=\"§ \\\" §\"",
    "A='§\n§'",
    "A=`§\n#§\nB=§`",
    "A=§\\\n§",
    "A=§ §#§",
    "A='§'\\''§'",
    "# A=§",
    "#A=\"§\n# §\"",
    "# café",
    "PORT=80",
    "",
    "A=-----BEGIN KEY-----\n§\n§==\n-----END KEY-----",
    "A=x://§:§@host/?a=§",
    "A=x://a:§/§@host",
    "A=\"§",
    "A='§\n§",
    "§",
    "§:§ §",
    "A={\n\"a\": \"§\"\n}",
    "A: |\n  §",
    "export A §",
];
const NPMRC: &[&str] = &[
    "//host/:_authToken=§",
    "_auth = \"§\"",
    "//host/a/:_password='§;§'",
    "; _authToken=§",
    "key=\"-----BEGIN KEY-----\n§\n-----END KEY-----\"",
    "registry=https://§:§@host/",
    "fund=false",
    "# café",
    "_auth=\"§",
    "§",
    "_authToken: §",
    "//host/:_authToken §",
];
pub(crate) const PYPIRC: &[&str] = &[
    "password = §",
    "Password:§ # §",
    "password =\n  §\n\n  §=",
    "; password = §",
    "# café",
    "repository = https://§:§@host/",
    "username = ada\n  password = §",
];
pub(crate) const NETRC: &[&str] = &[
    "machine a login b password §",
    "machine a\n\tlogin b\n\taccount §\n\tpassword \"§ \\\" §\"",
    "machine a password\n§",
    "machine a password §\\ §",
    "machine a\nmacdef init\nuser a §\n§\n",
    "machine a password § §",
    "machine a\n# password §",
];
const GIT_CREDENTIALS: &[&str] = &[
    "https://§:§@host",
    "https://§@host/a",
    "#https://a:§@host",
    "https://a:§/§@host",
    "§",
];
pub(crate) const GIT_CONFIG: &[&str] = &[
    "[remote \"a\"]\n\turl = https://§:§@host/a.git",
    "[url \"https://§@host/\"] insteadOf = a:",
    "[a]\nurl = \"https://a:§\"\\\n§@host",
    "[a]\nurl = https://a:§;§@host",
    "# café",
    "[http]\nextraheader = \"Authorization: Bearer §\"",
    "[a]\n;password = §",
    "[a]\ntoken=§ §",
    "[credential]\nhelper = \"!f() { echo \\\"password=§\\\"; }; f\"",
    "[alias]\na = \"!git push https://§@host; echo \\\"#\\\"\"",
    "[a]\nproxy = a:§@host:80",
];
const FORMATS: &[(Format, &[&str])] = &[
    (Format::Env, ENV),
    (Format::Npmrc, NPMRC),
    (Format::Pypirc, PYPIRC),
    (Format::Netrc, NETRC),
    (Format::GitCredentials, GIT_CREDENTIALS),
    (Format::GitConfig, GIT_CONFIG),
];
/// The pieces of all the formats' syntax.
const PIECES: &[&str] = &[
    "\n",
    "\n",
    "\r",
    " ",
    " ",
    "\t",
    "=",
    "=",
    ":",
    ": ",
    "\"",
    "'",
    "`",
    "\\",
    "#",
    "# ",
    ";",
    "@",
    "/",
    "?",
    "&",
    ",",
    "[",
    "]",
    "[a \"",
    "\"]",
    "A",
    "a",
    "é",
    "1",
    "true",
    "x://",
    "password",
    "zq81xk27vb55",
    "export ",
    "-----BEGIN",
    "-----END",
    "machine ",
    "login ",
    "macdef ",
    "//a/:",
];

/// Nothing but a secret has this in it.
pub(crate) const MARK: &str = "zq";

fn file() -> impl Strategy<Value = (Format, String)> {
    select(FORMATS).prop_flat_map(|(format, entries)| {
        vec(select(entries), 1..6).prop_map(move |entries| (format, entries.join("\n")))
    })
}

fn encodings(text: &str) -> [Vec<u8>; 5] {
    let marked = format!("\u{feff}{text}");
    [
        text.into(),
        text.chars().map(|c| c as u8).collect(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        marked.into(),
    ]
}

fn masked(format: Format, text: &str) -> String {
    String::from_utf8(format.mask(text.as_bytes())).unwrap()
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn no_planted_secret_survives_and_the_result_tells_nothing_of_it(
        (format, text) in file(),
        secret in "zq([a-z]{1,6}|[A-Za-z0-9]{20,40})",
        line_end in select(&["\n", "\r\n", "\r"][..]),
        final_line_end: bool,
    ) {
        let text = (text + if final_line_end { "\n" } else { "" }).replace('\n', line_end);
        let expected = masked(format, &text.replace('§', "zqx"));
        prop_assert!(!expected.contains(MARK), "{expected}");
        prop_assert_eq!(&masked(format, &expected), &expected);
        let text = text.replace('§', &secret);
        prop_assert_eq!(&masked(format, &text), &expected);
        for (file, expected) in encodings(&text).iter().zip(encodings(&expected)) {
            prop_assert_eq!(format.mask(file), expected);
        }
    }

    #[test]
    fn masking_twice_is_masking_once(pieces in vec(select(PIECES), 0..24)) {
        for &(format, _) in FORMATS {
            let once = masked(format, &pieces.concat());
            prop_assert_eq!(masked(format, &once), once, "{:?} {:?}", format, pieces.concat());
        }
    }

    #[test]
    fn no_bytes_cause_a_panic(mark in select(vec![&b""[..], b"\xff\xfe"]), bytes: Vec<u8>) {
        for (format, _) in FORMATS {
            format.mask(&[mark, &bytes].concat());
        }
    }
}
