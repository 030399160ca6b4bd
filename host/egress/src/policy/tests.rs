use super::*;

fn policy(rules: &[&str]) -> Policy {
    let mut policy = Policy::default();
    rules
        .iter()
        .for_each(|rule| _ = policy.allow(rule).unwrap());
    policy
}

fn host(text: &str) -> Host {
    text.parse().unwrap()
}

fn parse(text: impl AsRef<[u8]>) -> std::result::Result<Policy, String> {
    let value_of = |name: &str| match name {
        "TOKEN" => Ok("a secret value\n".into()),
        _ => Err(format!("{name} is not set")),
    };
    Policy::parse("net.toml".as_ref(), text.as_ref(), value_of).map_err(|it| it.to_string())
}

#[test]
fn a_wildcard_admits_the_names_beneath_it_on_its_port() {
    let policy = policy(&["*.a.test:443"]);
    for name in ["X.A.test.", "x.y.a.test"] {
        assert_eq!(policy.admit(&host(name), 443), Ok(Depth::Tunnel));
    }
    for (name, port) in [
        ("xa.test", 443),
        ("a.test", 443),
        ("x.a.test", 80),
        ("1.1.1.1", 443),
    ] {
        let rule = policy.admit(&host(name), port).unwrap_err().rule;
        assert_eq!(rule, Some(format!("{name}:{port}")));
    }
}

#[test]
fn rules_are_read_as_people_write_them_and_survive_being_stored() {
    for (text, meaning) in [
        (" Example.COM. ", "example.com"),
        ("https://example.com/", "example.com:443"),
        (
            "GET, HEAD  HTTP://example.com:8080/a/b",
            "GET,HEAD example.com:8080/a/b",
        ),
        ("10.0.0.0/8:5432-5440", "10.0.0.0/8:5432-5440"),
        ("10.0.0.1/api", "10.0.0.1/32/api"),
        ("10.0.0.1:80/8", "10.0.0.1/32:80/8"),
        ("fd00::/8", "[fd00::/8]"),
        ("[::ffff:1.2.3.4]:80", "1.2.3.4/32:80"),
        ("::1", "[::1/128]"),
        ("GET public:443", "GET public:443"),
    ] {
        let rule: Rule = text.parse().unwrap();
        assert_eq!(rule.to_string(), meaning);
        assert_eq!(meaning.parse::<Rule>().unwrap(), rule);
    }
    let presets = policy(&["pip", "npm", "cargo", "apt", "GitHub"]);
    assert!(presets.rules().iter().all(|it| it.ports.len() == 1));
    assert!(
        presets
            .admit(&host("raw.githubusercontent.com"), 443)
            .is_ok()
    );
}

#[test]
fn a_wrong_rule_says_what_is_wrong() {
    for (text, words) in [
        ("*", "`public`"),
        (".a.test", "wildcard"),
        ("a.test b.test", "one rule at a time"),
        ("a.test:0", "port"),
        ("a.test:9-1", "port"),
        ("10.0.0.1/8", "no bits"),
        ("10.0.0.0/33", "range"),
        ("010.0.0.1", "decimal"),
        ("443", "decimal"),
        ("ssh://a.test", "scheme"),
        ("a.test/v1/*", "prefix"),
        ("bücher.test", "xn--"),
        ("", "neither"),
    ] {
        let error = text.parse::<Rule>().unwrap_err().to_string();
        assert!(error.contains(words), "{text}: {error}");
    }
    let error = "https://me:hunter2@a.test".parse::<Rule>().unwrap_err();
    assert!(!error.to_string().contains("hunter2"));
}

#[test]
fn a_name_reaches_a_special_address_only_if_that_is_named_too() {
    let reaches = |policy: &Policy, address: &str, standing| {
        (policy.admit_address(&host("a.test"), address.parse().unwrap(), 443, standing)).is_ok()
    };
    let open = policy(&[
        "public",
        "0.0.0.0/0",
        "::/0",
        "10.1.0.0/16:443",
        "127.0.0.1:80",
    ]);
    for address in ["1.1.1.1", "10.1.2.3", "64:ff9b::a01:203"] {
        assert!(reaches(&open, address, Standing::Foreign), "{address}");
    }
    for address in [
        "10.2.0.1",
        "127.0.0.1",
        "::1",
        "169.254.169.254",
        "::ffff:192.168.0.1",
    ] {
        assert!(!reaches(&open, address, Standing::Foreign), "{address}");
    }
    assert!(!reaches(&open, "1.1.1.1", Standing::Own));
    assert!(reaches(&policy(&["1.1.1.1"]), "1.1.1.1", Standing::Own));

    let mut pinned = policy(&["a.test", "127.0.0.0/8"]);
    pinned.pin("a.test", [10, 0, 0, 5].into()).unwrap();
    assert!(reaches(&pinned, "10.0.0.5", Standing::Foreign));
    assert!(pinned.admit(&host("10.0.0.5"), 443).is_err());
    assert!(
        !reaches(&pinned, "10.0.0.5", Standing::Api)
            && !reaches(&pinned, "127.0.0.1", Standing::Api)
    );
    assert!(reaches(
        &policy(&["127.0.0.1:443"]),
        "127.0.0.1",
        Standing::Api
    ));
}

#[test]
fn a_request_must_stay_within_a_method_and_a_prefix_which_a_secret_does_not_widen() {
    let mut policy = policy(&["GET https://a.test/v1", "POST a.test/v2/"]);
    policy.broker("TOKEN@a.test", "a secret value").unwrap();
    let ask = |method, path| policy.admit_request((&host("a.test"), 443), (method, path), false);
    for path in ["/v1", "/v1/", "/v1/@scope%2fname", "/v1/a..b", "/v1/..data"] {
        assert_eq!(ask("GET", path), Ok(()), "{path}");
    }
    for path in [
        "/",
        "/v1x",
        "/v2/",
        "/v1/../x",
        "/v1/%2e%2E/x",
        "/v1/..%2fx",
        "/v1/..;/x",
        "/v1/a\\..\\x",
        "/v1/%252e%252e/",
    ] {
        assert!(ask("GET", path).is_err(), "{path}");
    }
    assert!(
        policy
            .admit_request((&host("a.test"), 443), ("GET", "/v1"), true)
            .is_err()
    );
    assert_eq!(
        ask("PUT", "/v1/a'$(b)").unwrap_err().rule.unwrap(),
        "PUT a.test:443/v1/"
    );
    assert_eq!(ask("A'B", "/v1").unwrap_err().rule.unwrap(), "a.test:443");
}

#[test]
fn a_value_is_neither_printed_nor_stored() {
    let mut policy = Policy::default();
    policy.broker("TOKEN@a.test", "a secret value").unwrap();
    let stored = serde_json::to_string(&policy).unwrap();
    assert!(!format!("{stored} {policy:?}").contains("a secret"));
    let mut resumed: Policy = serde_json::from_str(&stored).unwrap();
    assert_eq!(resumed.drop_unfilled(), policy.grants());
    assert_eq!(resumed.admit(&host("a.test"), 443), Ok(Depth::Tunnel));
    for (grant, value) in [
        ("T=hunter22@a.test", "hunter22"),
        ("T@*.a.test", "hunter22"),
        ("T@a.test", "hunter2"),
        ("T@a.test", "hunter2\r\nX: y"),
    ] {
        assert!(
            !policy
                .broker(grant, value)
                .unwrap_err()
                .to_string()
                .contains("hunter")
        );
    }
}

#[test]
fn a_file_reads_alike_however_it_was_saved() {
    let text = "allow = ['pip',\n  'db.test:5432']\nsecrets = ['TOKEN@a.test']\n[hosts]\n'db.test' = '10.0.0.5'\n[limits]\nconnections = 3\nrate = 7\nbytes = '2G'\nbandwidth = 2097152\n";
    let mut expected = policy(&["pip", "db.test:5432"]);
    expected.broker("TOKEN@a.test", "a secret value").unwrap();
    expected.pin("db.test", [10, 0, 0, 5].into()).unwrap();
    expected.limits = Limits {
        connections: 3,
        rate: 7.try_into().unwrap(),
        bytes: 2 << 30,
        bandwidth: NonZeroU64::new(2 << 20),
    };
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let wide = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
    for bytes in [text.as_bytes(), windows.as_bytes(), &wide] {
        assert_eq!(parse(bytes).as_ref(), Ok(&expected));
    }
}

#[test]
fn a_wrong_file_names_its_line() {
    for (text, words) in [
        ("\nalow = []", "net.toml:2: unknown field `alow`"),
        (
            "allow = [\n'a.test',\n'*']",
            "net.toml:3: cannot use the rule",
        ),
        ("secrets = ['OTHER@a.test']", "net.toml:1: OTHER is not set"),
        (
            "[hosts]\ndb = 'far'",
            "net.toml:2: expected a name and an address",
        ),
        (
            "[limits]\nconnections = 5000",
            "net.toml:2: expected 1 to 900",
        ),
        ("[limits]\nbytes = 'lots'", "net.toml:2: expected a size"),
        ("allow = [\u{201c}pip\u{201d}]", "curly quotes"),
    ] {
        let error = parse(text).unwrap_err();
        assert!(error.contains(words), "{error}");
    }
    assert!(parse(format!("allow = {}", "[".repeat(100_000))).is_err());
}

#[test]
fn withholding_only_takes_away() {
    let mut policy = policy(&["*.a.test"]);
    let reaches = |policy: &Policy, name, last| {
        let address = [1, 1, 1, last].into();
        policy.admit(&host(name), 443).is_ok()
            && policy
                .admit_address(&host(name), address, 443, Standing::Foreign)
                .is_ok()
    };
    policy
        .withhold(&["0.0.0.0/0"], &["x.a.test", "b.test"])
        .unwrap();
    assert_eq!(
        ["x.a.test", "y.a.test", "b.test"].map(|it| reaches(&policy, it, 1)),
        [true, false, false]
    );
    assert!(policy.admit_lookup(&host("y.a.test")).is_err());
    policy.withhold(&["1.1.1.0/24"], &["1.1.1.2"]).unwrap();
    assert_eq!(
        [1, 2].map(|it| reaches(&policy, "y.a.test", it)),
        [false, true]
    );
}
