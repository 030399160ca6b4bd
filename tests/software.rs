//! Ordinary software on the stock kernel and template.

use crate::fixture::{eval, repository, sandbox, sh};

crate::tests![
    the_kernel_has_what_ordinary_software_needs,
    the_user_can_sudo_and_pip_install,
    a_workbook_becomes_a_chart,
];

fn the_kernel_has_what_ordinary_software_needs() {
    let probe = std::fs::read_to_string(repository().join("tests/kernel_features.py")).unwrap();
    let mut sandbox = sandbox();
    assert_eq!(eval(&mut sandbox, &format!("{probe}\nmissing()")), "[]");
    let namespaces = "unshare --map-root-user --mount --net --uts --ipc --pid --fork id -u";
    assert_eq!(sh(&mut sandbox, namespaces), "0\n");
}

fn the_user_can_sudo_and_pip_install() {
    let mut sandbox = sandbox();
    assert_eq!(
        sh(&mut sandbox, "sudo id -un 2>&1; curl --version | head -c 4"),
        "root\ncurl"
    );
    let wheel = "import zipfile
with zipfile.ZipFile('/tmp/leaf-1-py3-none-any.whl', 'w') as wheel:
    wheel.writestr('leaf.py', 'colour = \"green\"')
    wheel.writestr('leaf-1.dist-info/METADATA', 'Metadata-Version: 2.1\\nName: leaf\\nVersion: 1')
    wheel.writestr('leaf-1.dist-info/WHEEL', 'Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any')
    wheel.writestr('leaf-1.dist-info/RECORD', '')";
    eval(&mut sandbox, wheel);
    sh(
        &mut sandbox,
        "pip install --no-index /tmp/leaf-1-py3-none-any.whl",
    );
    assert_eq!(eval(&mut sandbox, "import leaf; leaf.colour"), "'green'");
}

fn a_workbook_becomes_a_chart() {
    let code = "import pandas
pandas.DataFrame({'amount': [3, 4]}).to_excel('book.xlsx')
pandas.read_excel('book.xlsx').amount.plot().figure.savefig('chart.png', dpi=20)
open('chart.png', 'rb').read(4)";
    assert_eq!(eval(&mut sandbox(), code), r"b'\x89PNG'");
}
