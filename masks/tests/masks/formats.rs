//! What each format looks like once it is masked.

use keiki_masks::{Format, MAX_FILE_BYTES, STAND_IN};

/// Each case is a file with its secrets between `«` and `»`, and those alone become stand-ins.
#[track_caller]
fn assert_masks(format: Format, cases: &[&str]) {
    for case in cases {
        let parts = case.split(['«', '»']).enumerate();
        let expected: String = parts.map(|(n, part)| [part, STAND_IN][n % 2]).collect();
        assert_eq!(
            masked(format, &case.replace(['«', '»'], "")),
            expected,
            "{case}"
        );
    }
}

fn masked(format: Format, text: &str) -> String {
    String::from_utf8(format.mask(text.as_bytes())).unwrap()
}

#[test]
fn env_keeps_what_is_evidently_harmless() {
    assert_masks(
        Format::Env,
        &[
            "",
            "A=\nB=''\nAUTH_ENABLED=true\nPORT=3000 #web\nNODE_ENV=development\nKEY= # fill in\n",
            "DB_HOST=db.internal\nAWS_REGION=us-east-1\nAPI_KEY=${OTHER}\nexport API_KEY",
            "API=https://api.example.com/v1\nORIGINS=http://localhost:3000,http://[::1]:80/",
            "# Café settings\n# === Database ===\n# TODO: ask about the password policy\n",
            "# See https://example.com/docs.\nuse flake\nlayout python3\nPATH_add ./bin\n",
        ],
    );
}

#[test]
fn env_masks_every_other_value() {
    assert_masks(
        Format::Env,
        &[
            "ADMIN=«swordfish»\nPIN=«1234»\nDB_PASSWORD=«postgres»\nACCOUNT=«123456789»",
            "export A = \"«b \\\" c»\" # note\nB: '«c»'\nC=`«d»`\nD=«e #f» # note\nE=«#f»\n",
            "A=\"«one\nB=two\n»\"\nC=«one\\\ntwo»\nD=«\"open\nrest»\nE=1\nF=«'open»\nG='«x»'",
            "A=«\"$PATH\":/bin»\nB=1\nC=\"«{\"a\":\"b\"}»\"\n",
            "K=«-----BEGIN KEY-----\nabc\nAB==\n-----END KEY-----»\n# next\nb=1",
            "# OLD=«value»\n#export B=\"«one\n# two»\"\n# the password is «plain words»\n",
            "A=1 # was «zq81xk27vb»\n# «-----BEGIN KEY-----\n# abc\n# -----END KEY-----»\n",
        ],
    );
}

#[test]
fn a_url_keeps_its_scheme_and_host_if_they_are_certain() {
    assert_masks(
        Format::Env,
        &[
            "A=postgres://«app»:«p@ss»@db:5432/app?sslmode=require #main",
            "A=redis://:«pass»@cache\nB=https://«token»@example.com/1",
            "A=https://example.com/x?sig=«a&b=c»\nB=https://example.com/«a/zq81xk27vb»",
            "WEBHOOK=https://example.com/«topic»\nA=mongodb://«a»:«b»@one:1,two:2/db",
            "A=https://«app:pa/ss@host»\nB=https://«app:12#34@host»\nC=https://«app:pass»",
            "A=jdbc:sqlserver://«host;password=x»",
            "A=https://«example.com,pass»\nB=x://«a:12,x://b@host»",
        ],
    );
}

#[test]
fn lines_that_cannot_be_parsed_become_one_comment() {
    let text = "A=1\nstray words\nuser:pass\nemVicmEgcXVpbHQ=\nB=1\nemVicmEgcXVpbHQ=\n";
    let expected = format!("A=1\n# {STAND_IN}\nB=1\n# {STAND_IN}\n");
    assert_eq!(masked(Format::Env, text), expected);
}

#[test]
fn npmrc_keeps_its_settings() {
    assert_masks(
        Format::Npmrc,
        &[
            "registry=https://example.com/ ;ours\nalways-auth=true\ncache=C:\\npm\\\nsave-prefix=~\n",
            "@a:registry=https://example.com/@a/\n//example.com/:_authToken=${NPM_TOKEN}\n",
            "//example.com/:_authToken=«a;b»\n_auth = \"«YTpi»\"\n//h:80/:_password=«c»\nkey=\"«d»\"",
            "; _authToken=«old»\nproxy=http://«a»:«b»@proxy:8080\n",
            "//example.com/«zq81xk27vb55mm3a/»:always-auth=true",
        ],
    );
}

#[test]
fn pypirc_keeps_its_servers() {
    assert_masks(
        Format::Pypirc,
        &[
            "[distutils]\nindex-servers =\n  pypi\n  ours\n\n[pypi]\n  username = __token__\n",
            "[a]\n  username: ada\n  password: «b # c»\n  repository = https://«a»:«b»@example.com/\n",
            "[a]\npassword =\n  «one\n\n# two\n  three»\n\n# password = «old»\n[b]\n",
        ],
    );
}

#[test]
fn netrc_keeps_its_machines() {
    assert_masks(
        Format::Netrc,
        &[
            "machine a login ada password «b» account «c»\ndefault login anonymous password «#d»",
            "machine a\n\tlogin «zq81xk27vb»\n\tpassword\n\"«b \\\" login c»\" # note\n",
            "machine a password «two words» login b\n#machine c password «old»\n",
            "macdef init\n«user a b\ncd c»\n\nmachine d\n",
        ],
    );
}

#[test]
fn git_credentials_keep_their_hosts() {
    let text = "https://«ada»:«p%40ss»@example.com\nhttps://«token»@example.com:8443/a.git\n";
    assert_masks(Format::GitCredentials, &[text]);
}

#[test]
fn git_config_without_a_secret_is_unchanged() {
    assert_masks(
        Format::GitConfig,
        &[r#"[core]
	bare = false ; as usual
	symlinks
	hooksPath = .husky/_
	sshCommand = "ssh -i ~/.ssh/id_ed25519"
[remote "origin"]
	url = git@example.com:ada/MyProject2024.git
	url = git@secrets.example.com:ada/token-service.git
	pushurl = ssh://git@example.com:22/a.git #mirror
	url = https://example.com/org/Our%20VeryLongProjectName/_git/a
	fetch = +refs/heads/*:refs/remotes/origin/*
[branch "fix-3f9a1c2e7b4d"]
	merge = refs/heads/fix-3f9a1c2e7b4d
[user]
	email = 12345678+ada@example.com
	signingkey = 3F9A1C2E7B4D5A60
[credential "https://example.com"]
	helper = cache --timeout=3600
	helper = !gh auth git-credential
[alias]
	l = "log --format=\"%h %s\" # short"
"#],
    );
}

#[test]
fn git_config_loses_its_credentials() {
    assert_masks(
        Format::GitConfig,
        &[
            "[remote \"a\"] url = https://«ada»:«b»@example.com/a.git\n",
            "[url \"https://«token»@example.com/\"]\ninsteadOf = https://«a»:«b»@example.com/\n",
            "[http]\nextraHeader = AUTHORIZATION: «basic YTpi»\nproxy = «a»:«b»@proxy:80\n",
            "[credential]\nhelper = «\"!f() { echo password=a; }; f\"»\n",
            "[a]\npassword = «one\\\ntwo» # note\ntoken = «a#b»\nsmtpPass = «\"open»\n",
            "[a]\n# url = https://«a»:«b»@example.com\nurl = https://«a:b#c@example.com»\n",
            "[alias]\nup = !curl --token «abc»\n",
        ],
    );
}

#[test]
fn what_cannot_be_read_is_replaced_whole() {
    assert_masks(Format::Opaque, &["", "«any\nthing»\n"]);
    let (large, growing) = (vec![b'\n'; MAX_FILE_BYTES + 1], b"A=b\n".repeat(100_000));
    for bytes in [
        &b"A\0=\0b\0"[..],
        b"\xff\xfeA",
        b"\xff\xfe\0\xd8",
        &large,
        &growing,
    ] {
        assert_eq!(
            Format::Env.mask(bytes),
            format!("# {STAND_IN}\n").as_bytes()
        );
    }
}
