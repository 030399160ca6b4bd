//! Finds the login that `docker login` left, in Docker's config file or with a credential helper.
//!
//! A parser's message can quote its input, so errors here give only a place in it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};
use keiki_toolchain::Job;
use serde::Deserialize;

use super::retry::receive;
use crate::Settings;
use crate::error::{Error, Result, heed, shown};
use crate::manifest::nullable;
use crate::reference::{DOCKER_HUB, canonical_registry};

/// The key under which Docker keeps Docker Hub's login.
const DOCKER_HUB_KEY: &str = "https://index.docker.io/v1/";
/// For the config file, and for what a helper prints. More is not read, and so is malformed.
const MAX_JSON_BYTES: u64 = 4 << 20;
const EXIT_POLL: Duration = Duration::from_millis(2);

/// A login. It has no `Debug`, so that it cannot be printed by accident.
#[derive(Default)]
pub(super) struct Credentials {
    user: String,
    password: Option<String>,
    /// An OAuth refresh token, which the token server takes in place of a password.
    pub(super) identity_token: Option<String>,
    /// A bearer token for the registry itself.
    pub(super) registry_token: Option<String>,
}

impl Credentials {
    /// The `Authorization` for the user and the password.
    pub(super) fn basic(&self) -> Option<String> {
        let pair = format!("{}:{}", self.user, self.password.as_ref()?);
        Some(format!("Basic {}", BASE64_STANDARD.encode(pair)))
    }

    pub(super) fn secrets(&self) -> impl Iterator<Item = &str> {
        let secrets = [&self.password, &self.identity_token, &self.registry_token];
        secrets.into_iter().filter_map(Option::as_deref)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DockerConfig {
    #[serde(deserialize_with = "nullable")]
    auths: BTreeMap<String, Option<Entry>>,
    creds_store: Option<String>,
    #[serde(deserialize_with = "nullable")]
    cred_helpers: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct Entry {
    auth: Option<String>,
    username: Option<String>,
    password: Option<String>,
    identitytoken: Option<String>,
    registrytoken: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct HelperAnswer {
    username: String,
    secret: String,
}

/// The login for a registry, if there is one. An error's message is whole without its source.
pub(super) fn find(registry: &str, settings: &Settings, job: &Job) -> Result<Option<Credentials>> {
    let Some(directory) = &settings.docker_config else {
        return Ok(None);
    };
    let path = directory.join("config.json");
    let in_file = |problem| Error::Invalid(format!("{} {problem}", path.display()));
    let mut config = read_config(&path).map_err(in_file)?;
    let key = match registry {
        DOCKER_HUB => DOCKER_HUB_KEY,
        other => other,
    };
    let helper = take(&mut config.cred_helpers, key, registry).or(config.creds_store);
    let helped = filled(helper).map_or(Ok(None), |helper| ask(&helper, key, settings, job));
    match (helped, take(&mut config.auths, key, registry).flatten()) {
        (helped @ (Ok(Some(_)) | Err(Error::Cancelled)), _) | (helped, None) => helped,
        // A file that was copied from a desktop names a helper that this machine lacks.
        (helped, Some(entry)) => match decode(entry) {
            Some(login) if login.secrets().next().is_some() => Ok(Some(login)),
            Some(_) => helped,
            None => Err(in_file(format!(
                "has an \"auth\" for {registry} that is not USER:PASSWORD in base64"
            ))),
        },
    }
}

fn read_config(path: &Path) -> Result<DockerConfig, String> {
    let mut json = Vec::new();
    match File::open(path).and_then(|file| file.take(MAX_JSON_BYTES).read_to_end(&mut json)) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            return Err(format!("cannot be read: {error}"));
        }
        _ => {}
    }
    let text = keiki_text::decode(&json).map_err(|why| format!("is malformed: {why}"))?;
    match text.as_bytes() {
        json if json.trim_ascii().is_empty() => Ok(DockerConfig::default()),
        json => serde_json::from_slice(json).map_err(|error| {
            let (line, column) = (error.line(), error.column());
            format!("is malformed at line {line}, column {column}")
        }),
    }
}

/// The value under `key`, or else under any other spelling of the registry, such as a URL.
fn take<T>(map: &mut BTreeMap<String, T>, key: &str, registry: &str) -> Option<T> {
    let names_registry = |name: &&String| {
        let name = name
            .split_once("://")
            .map_or(name.as_str(), |(_, rest)| rest);
        canonical_registry(name.split('/').next().unwrap_or_default()) == registry
    };
    let other = map.keys().find(names_registry).cloned();
    map.remove(key).or_else(|| map.remove(&other?))
}

fn filled(text: Option<String>) -> Option<String> {
    text.filter(|text| !text.is_empty())
}

fn decode(entry: Entry) -> Option<Credentials> {
    let (user, password) = match filled(entry.auth) {
        Some(auth) => {
            // `echo USER:PASSWORD | base64` wraps its lines, and encodes a newline at the end.
            let auth = auth.replace(['=', '\n', '\r', ' '], "");
            let pair = String::from_utf8(BASE64_STANDARD_NO_PAD.decode(auth).ok()?).ok()?;
            let (user, password) = pair.trim_end_matches(['\r', '\n']).split_once(':')?;
            (user.to_owned(), Some(password.to_owned()))
        }
        None => (entry.username.unwrap_or_default(), entry.password),
    };
    Some(Credentials {
        user,
        password: filled(password),
        identity_token: filled(entry.identitytoken),
        registry_token: filled(entry.registrytoken),
    })
}

fn ask(helper: &str, key: &str, settings: &Settings, job: &Job) -> Result<Option<Credentials>> {
    let program = format!("docker-credential-{helper}");
    let failed = |problem: &str| Error::Invalid(format!("{} {problem}", shown(&program)));
    if helper.contains('/') {
        return Err(failed("is no program's name"));
    }
    let mut child = Command::new(&program)
        .arg("get")
        .env("PATH", &settings.helper_path)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .map_err(|error| failed(&format!("cannot be run: {error}")))?;
    let outcome = converse(&mut child, key, settings.stall, job);
    _ = child.kill();
    _ = child.wait();
    let (succeeded, output) = outcome.map_err(|error| match error {
        Error::Cancelled => error,
        other => failed(&format!("failed: {other}")),
    })?;
    if !succeeded {
        // The protocol has a helper explain itself on its standard output.
        return match String::from_utf8_lossy(&output).trim() {
            "credentials not found in native keychain" => Ok(None),
            text if text.is_empty() || text.contains('{') => Err(failed("failed")),
            text => Err(failed(&format!("failed: {}", shown(text)))),
        };
    }
    let answer: HelperAnswer =
        serde_json::from_slice(&output).map_err(|_| failed("gave a malformed answer"))?;
    let mut login = Credentials::default();
    match (answer.username, filled(Some(answer.secret))) {
        (_, None) => return Ok(None),
        (user, secret) if user == "<token>" => login.identity_token = secret,
        (user, secret) => (login.user, login.password) = (user, secret),
    }
    Ok(Some(login))
}

/// Tells a helper the key, and returns whether it succeeded and what it printed.
fn converse(child: &mut Child, key: &str, limit: Duration, job: &Job) -> Result<(bool, Vec<u8>)> {
    let (input, output) = (child.stdin.take(), child.stdout.take());
    // A helper that does not read its input may still answer.
    _ = input.map(|mut input| input.write_all(key.as_bytes()));
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new().spawn(move || {
        let mut text = Vec::new();
        _ = output.map(|output| output.take(MAX_JSON_BYTES).read_to_end(&mut text));
        _ = sender.send(text);
    })?;
    let start = Instant::now();
    let in_time = || match start.elapsed() < limit {
        true => heed(job),
        false => Err(Error::Invalid(format!("no answer in {limit:?}"))),
    };
    let text = receive(&receiver, job, in_time)?.unwrap_or_default();
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok((status.success(), text));
        }
        in_time()?;
        thread::sleep(EXIT_POLL);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn login(registry: &str, file: &[u8]) -> Result<Option<(String, Option<String>)>> {
        let directory = tempfile::tempdir().unwrap();
        std::fs::write(directory.path().join("config.json"), file).unwrap();
        let settings = Settings {
            docker_config: Some(directory.path().into()),
            helper_path: directory.path().into(),
            ..Settings::default()
        };
        let found = find(registry, &settings, &Job::unattended())?;
        Ok(found.map(|login| (login.user, login.password)))
    }

    #[test]
    fn the_file_is_read_as_people_save_it() {
        let file = |key: &str, pair: &str| {
            let auth = BASE64_STANDARD.encode(pair);
            format!("{{\r\n\t\"auths\": {{\"{key}\": {{\"auth\": \"{auth}\"}}}}\r\n}}\r\n")
        };
        let plain = file(DOCKER_HUB_KEY, "me:ä:b");
        let marked = format!("\u{feff}{plain}");
        let fields = r#"{"credsStore": "absent", "credHelpers": null,
            "auths": {"docker.io": {"username": "me", "password": "ä:b", "auth": ""}}}"#;
        for file in [
            marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            marked.into_bytes(),
            file("https://registry-1.docker.io/v2/", "me:ä:b\n").into_bytes(),
            fields.into(),
            plain.clone().into_bytes(),
        ] {
            let expected = Some(("me".to_owned(), Some("ä:b".to_owned())));
            assert_eq!(login("docker.io", &file).unwrap(), expected);
        }
        assert_eq!(login("other.example", plain.as_bytes()).unwrap(), None);
        assert_eq!(login("docker.io", b"\n").unwrap(), None);
    }

    #[test]
    fn a_malformed_file_is_not_quoted() {
        for (file, hint) in [
            ("{\"auths\":\n {\"a.example\": \"sesame\"}}", "line 2"),
            (
                r#"{"auths": {"a.example": {"auth": "me:sesame"}}}"#,
                "base64",
            ),
        ] {
            let error = login("a.example", file.as_bytes()).unwrap_err().to_string();
            assert!(error.contains(hint) && !error.contains("sesame"), "{error}");
        }
    }
}
