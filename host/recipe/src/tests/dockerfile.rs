use std::process::Command;

use super::*;
use crate::Base;

fn docker(lines: &str) -> Plan {
    Project::new(&[]).docker(lines)
}

#[test]
fn lines_are_joined_across_comments_and_blanks_in_any_case() {
    let plan = docker("\n  # why \\\nrun a \\  \n  # skipped\n\n  b # kept\nRuN c\\\\\nRUN d\\\ne");
    assert_eq!(
        outline(&plan),
        [
            "@/ /bin/sh|-c|a   b # kept",
            "@/ /bin/sh|-c|c\\\\",
            "@/ /bin/sh|-c|de"
        ]
    );
    assert!(plan.steps[0].place.to_string().ends_with("Dockerfile:4"));
    assert_eq!(plan.steps[0].title, "RUN a b # kept");
}

#[test]
fn the_escape_directive_counts_only_at_the_top() {
    let project = Project::new(&[]);
    let text = "# syntax=docker/dockerfile:1\n#  ESCAPE = `\nFROM x\nENV A=c:\\d `\n B=`$A";
    assert_eq!(
        project.plan("Dockerfile", text).unwrap().settings.env,
        ["A=c:\\d", "B=$A"]
    );
    let text = "# a comment\n# escape=`\nFROM x\nENV A=`\\$";
    assert_eq!(
        project.plan("Dockerfile", text).unwrap().settings.env,
        ["A=`$"]
    );
}

#[test]
fn from_names_an_image_unless_it_says_keiki() {
    for (text, base) in [
        ("FROM python", Base::Image("python".into())),
        ("from keiki/python as build", Base::Stock("python".into())),
        ("FROM --platform=linux/amd64 scratch", Base::Scratch),
        (
            "ARG V=3\nARG T=$V-slim\nFROM --platform=$BUILDPLATFORM a:${T}",
            Base::Image("a:3-slim".into()),
        ),
    ] {
        let recipe = Project::new(&[])
            .read_with("Dockerfile", text, &[])
            .unwrap();
        assert_eq!(recipe.base, base);
        assert!(
            recipe
                .base_place()
                .to_string()
                .ends_with(&format!(":{}", text.lines().count()))
        );
        assert!(recipe.plan(Default::default()).unwrap().steps.is_empty());
    }
}

#[test]
fn arguments_reach_commands_once_declared_and_never_the_image() {
    let text = "ARG V=1 HIDDEN=h\nFROM a:$V\nRUN x\nARG V UNSET TARGETARCH\nARG B=b C=${B}c\nRUN x\n\
                ENV B=env\nARG B=late OLD=new\nRUN x";
    let given = [("V", "0"), ("V", "$2"), ("TYPO", ""), ("no_proxy", "p")];
    let recipe = Project::new(&[])
        .read_with("Dockerfile", text, &given)
        .unwrap();
    assert_eq!(recipe.base, Base::Image("a:$2".into()));
    assert_eq!(recipe.unused_build_args(), ["TYPO"]);
    let plan = recipe
        .plan(Settings {
            env: vec!["OLD=old".into()],
            ..Settings::default()
        })
        .unwrap();
    assert_eq!(
        environments(&plan),
        [
            "OLD=old no_proxy=p",
            "OLD=old no_proxy=p V=$2 TARGETARCH=amd64 B=b C=bc",
            "OLD=new no_proxy=p V=$2 TARGETARCH=amd64 B=env C=bc",
        ]
    );
    assert_eq!(plan.settings.env, ["OLD=old", "B=env"]);
}

#[test]
fn env_has_two_forms_and_sees_the_values_from_before_its_line() {
    let plan = docker(
        "ENV A=1 B=\"x y\" C=x\\ y D=\nENV A=2 E=$A\nENV F  two \"b c\" $A=\nENV PATH=/x:$PATH",
    );
    assert_eq!(
        plan.settings.env[..6],
        ["A=2", "B=x y", "C=x y", "D=", "E=1", "F=two b c 2="]
    );
    assert!(plan.settings.env[6].starts_with("PATH=/x:/usr/local/sbin:"));
}

/// The cases on which Docker and bash agree, with bash to say what is right.
#[test]
fn variables_expand_as_in_a_shell() {
    let words = r#"$F ${F}x $Fx '$F' "$F" \$F "\$F\n\"" a'"'b $ "a$" ${U:-d} ${E:-d} ${E-d} ${U-$F}
        ${F:+y} ${E:+y} ${E+y} ${U+y} ${F:?} ${E?} ${U:-${V:-"x}"}} ${F#*.} ${F##*.} ${F%.*} ${F%%.*}
        ${F#x} ${F%?} ${F#*/} ${F%é*} ${F/./-} ${F//./-} ${F/.*/} ${F//?/x} ${E/*/x} ${S#a\*} ${S%\*b}"#;
    let variables = "F=é/a.tar.gz E= S=a*b";
    let lines: String = words
        .split_whitespace()
        .map(|word| format!("X={word}; echo \"X=$X\"\n"))
        .collect();
    let script = format!("unset U V Fx; {variables}\n{lines}");
    let output = Command::new("bash")
        .args(["-c", &script])
        .env("LC_ALL", "C.UTF-8")
        .output()
        .unwrap();
    let expected = String::from_utf8(output.stdout).unwrap();
    assert_eq!(expected.lines().count(), words.split_whitespace().count());
    for (word, expected) in words.split_whitespace().zip(expected.lines()) {
        assert_eq!(
            docker(&format!("ENV {variables}\nENV X={word}"))
                .settings
                .env[3],
            expected,
            "{word}"
        );
    }
}

#[test]
fn commands_follow_the_shell_the_user_and_the_directory() {
    let plan = docker(
        r#"ARG U=app
        WORKDIR /a
        RUN --mount=type=cache,target=/c --network=none [ -f $U ]
        USER $U:staff
        WORKDIR b/../"c d"/
        SHELL ["/bin/bash", "-ec"]
        RUN x
        RUN ["y", "$U", ""]
        WORKDIR /
        LABEL a="b
        EXPOSE 80
        VOLUME /v
        HEALTHCHECK --interval=1s CMD true
        STOPSIGNAL 9
        MAINTAINER me"#,
    );
    assert_eq!(
        outline(&plan),
        [
            "@mkdir /a",
            "@/a /bin/sh|-c|[ -f $U ]",
            "app:staff@mkdir /a/c d",
            "app:staff@/a/c d /bin/bash|-ec|x",
            "app:staff@/a/c d y|$U|",
        ]
    );
    assert_eq!(
        [plan.settings.user, plan.settings.workdir],
        ["app:staff", "/"]
    );
}

#[test]
fn an_entrypoint_resets_only_an_inherited_cmd() {
    let base = Settings {
        entrypoint: vec!["old".into()],
        cmd: vec!["inherited".into()],
        ..Settings::default()
    };
    for (lines, entrypoint, cmd) in [
        ("", "old", "inherited"),
        ("ENTRYPOINT [\"new\"]", "new", ""),
        ("CMD own $X\nENTRYPOINT []", "", "/bin/sh|-c|own $X"),
        ("ENTRYPOINT new\nCMD [\"own\"]", "/bin/sh|-c|new", "own"),
    ] {
        let recipe = Project::new(&[]).read_with("Dockerfile", format!("FROM x\n{lines}"), &[]);
        let settings = recipe.unwrap().plan(base.clone()).unwrap().settings;
        assert_eq!(
            [settings.entrypoint.join("|"), settings.cmd.join("|")],
            [entrypoint, cmd]
        );
    }
}

#[test]
fn each_form_of_heredoc_runs() {
    let plan = docker(
        "ONBUILD RUN <<EOF\nskipped\nEOF\n\
         RUN <<EOF\n# FROM\n\necho one\nEOF\n\
         RUN cat <<-'A' && cat << B\n\t$two\n\tA\n$((1+2))\nB\n\
         RUN <<EOF\n#!/bin/cat\n'four' %s\nEOF\n\
         RUN <<EOF\n#!/bin/sh\nexit 5\nEOF\n\
         RUN echo \"<<NOT\" $((3<<1))",
    );
    let scratch = tempfile::tempdir().unwrap();
    let results = plan.steps.iter().map(|step| {
        let Action::Run { argv, .. } = &step.action else {
            panic!("{step:?}")
        };
        let output = Command::new(&argv[0])
            .args(&argv[1..])
            .env("TMPDIR", scratch.path())
            .output()
            .unwrap();
        format!(
            "{}{}",
            String::from_utf8(output.stdout).unwrap(),
            output.status.code().unwrap()
        )
    });
    assert_eq!(
        results.collect::<Vec<_>>(),
        [
            "one\n0",
            "$two\n3\n0",
            "#!/bin/cat\n'four' %s\n0",
            "5",
            "<<NOT 6\n0"
        ]
    );
    assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 0);
}

#[test]
fn a_mistake_names_its_line_and_the_fix() {
    let project = Project::new(&["a"]);
    for (text, line, words) in [
        ("# nothing", 1, "begin with FROM"),
        ("\nRUN x", 2, "move it below FROM"),
        ("base = \"python\"", 1, "end its name in .toml"),
        ("# escape=x", 1, "use \\ or `"),
        ("# escape=`\n# escape=`", 2, "set twice"),
        ("FROM a b", 1, "FROM IMAGE AS NAME"),
        ("FROM a:$V", 1, "an ARG above FROM"),
        ("FROM keiki/pyton", 1, "did you mean `python`"),
        (
            "FROM --platform=linux/arm64 a",
            1,
            "use --platform=linux/amd64",
        ),
    ] {
        project.refuses("Dockerfile", text, line, words);
    }
    for (text, words) in [
        ("FROM b", "merge the stages"),
        ("CPOY a b", "did you mean COPY"),
        ("  && make", "end the line above in \\"),
        ("RUN", "has no arguments"),
        ("RUN []", "name a program"),
        ("CMD [\"a\", 1]", "double quotes"),
        ("RUN <<EOF\nx\n EOF", "holds `EOF` alone"),
        (
            "RUN --mount=type=secret,id=a x",
            "COPY what the command needs",
        ),
        ("RUN --mount=target=/a x", "COPY what the command needs"),
        (
            "RUN --mount=type=cache,from=b x",
            "COPY what the command needs",
        ),
        ("SHELL bash -c", "JSON list"),
        ("ENV A", "write NAME=VALUE"),
        ("ENV A=b c", "quotes around spaces"),
        ("ENV =b", "cannot name a variable"),
        ("ENV A=\"b", "lacks a closing \""),
        ("ENV A=${B", "lacks a closing }"),
        ("ENV A=${B:1}", "use } or one of"),
        ("ENV A=${}", "write ${NAME}"),
        ("ENV A=${B:?why}", "`B` needs a value (`why`)"),
        ("ARG A = b", "with no spaces"),
        ("RUN [\"a\\u0000\"]", "NUL"),
        ("COPY a", "COPY SOURCE DESTINATION"),
        ("COPY --from=b a b", "use the result as the base"),
        ("COPY --chwon=b a b", "did you mean `--chown`"),
        ("COPY --chown b a b", "write --chown=VALUE"),
        ("COPY --chown=a --chown=b a b", "given twice"),
        ("COPY --link=maybe a b", "--link=true"),
        ("COPY --chmod=999 a b", "like 755"),
        ("COPY <<../x /\n../x", "call the heredoc EOF"),
        ("COPY $U /", "a source is empty"),
        ("COPY [a /", "close each ["),
        ("COPY missing /", "there is no `missing` to copy"),
        (
            "ADD https://example.invalid/a /",
            "download it into the context",
        ),
    ] {
        project.refuses("Dockerfile", format!("FROM a\n\n{text}\n"), 3, words);
    }
}
