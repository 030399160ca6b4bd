//! What a template's author writes. The first byte says which kind of file follows.

use keiki_recipe::fuzzing::{check_archive, check_dockerfile, check_dockerignore, check_toml};

const DOCKERFILE: &str = "# escape=\\\nARG A=1\nFROM keiki/python AS b\nARG A\nENV B=\"${A:-x} ${A#g*}\" \\\n C=${B//i/$A}\n\
    WORKDIR /$A\nRUN [\"a\"]\nRUN <<-END\n\techo $B\nEND\nCOPY --chmod=u+x <<\"F\" f\ntext\nF\nUSER 1:2\nCMD c";
const TOML: &str = "base = 'python'\nenv = { A = '$$${B:-c}' }\nmemory = '1G'\nstart = ['a']\nready = 80\n\
    [[steps]]\nrun = 'a'\nuser = 'b'\n[[steps]]\ncopy = ['*.c']\nto = '/'\nmode = '755'";
const IGNORED: &str = "a/b/c.pyc\n**/*.pyc\n!a/[b-d]?\n# note";

pub(crate) fn run(input: &[u8]) {
    let checks = [
        check_dockerfile,
        check_toml,
        check_dockerignore,
        check_archive,
    ];
    if let Some((kind, file)) = input.split_first()
        && let Err(error) = checks[usize::from(*kind) % checks.len()](file)
    {
        assert!(
            !error
                .to_string()
                .contains(|it: char| it.is_control() && it != '\n')
        );
    }
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let texts = [DOCKERFILE, TOML, IGNORED].map(Vec::from);
    let files = (0..).zip(texts).chain(
        crate::layer::seeds()
            .into_iter()
            .map(|archive| (3, archive)),
    );
    files
        .map(|(kind, file)| [vec![kind], file].concat())
        .collect()
}
