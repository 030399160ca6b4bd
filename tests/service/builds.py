"""The templates that E2B's SDKs ask for by default, and those that they build."""

import os
import pathlib
import tempfile

import e2b
from e2b import BuildException, SandboxException, Template, wait_for_file
from sdk import PATIENT, Case


class Templates(Case):
    def test_the_defaults_have_what_the_sdks_examples_use(self):
        base = e2b.Sandbox.create(**PATIENT)
        self.addCleanup(base.kill)
        shown = base.commands.run("pwd; sudo id -u; which node git", timeout=0).stdout
        self.assertEqual(shown, "/home/user\n0\n/usr/bin/node\n/usr/bin/git\n")
        box, names = self.sandbox(), "scipy sklearn seaborn requests"
        code = f"import importlib.util as it; all(map(it.find_spec, {names!r}.split()))"
        self.assertEqual(box.run_code(code).text, "True")
        self.assertEqual(box.run_code("6 * 7", language="js", timeout=0).text, "42")

    def test_a_build_is_its_tenants_alone(self):
        context = self.enterContext(tempfile.TemporaryDirectory())
        pathlib.Path(context, "src/deep").mkdir(parents=True)
        pathlib.Path(context, "src/deep/a.txt").write_text("copied")
        template = (
            Template(file_context_path=context)
            .from_base_image()
            .set_envs({"GREETING": 'say "hi"', "PATH": "/opt:$PATH"})
            .copy("src/**/*.txt", "app")
            .run_cmd('echo "$GREETING $(id -un) ${PATH%%:*}" >>app/deep/a.txt')
            .set_start_cmd("touch /tmp/up; sleep infinity", wait_for_file("/tmp/up"))
        )
        log = []
        built = Template.build(
            template, "mine", cpu_count=1, memory_mb=512, on_build_logs=log.append
        )
        self.assertTrue(any("RUN echo" in it.message for it in log), log)
        box = self.sandbox("mine")
        self.assertEqual(box.files.read("app/deep/a.txt"), 'copiedsay "hi" user /opt\n')
        self.assertEqual((box.files.exists("/tmp/up"), box.get_info().memory_mb), (True, 512))

        theirs = {"api_key": os.environ["OTHER_KEY"]}
        self.assertEqual(
            [Template.exists("mine"), Template.exists("mine", **theirs)], [True, False]
        )
        for name in "mine", built.template_id, f"tenant.{built.template_id}":
            self.assertRaisesRegex(SandboxException, "not found", self.sandbox, name, **theirs)
        self.assertTrue(e2b.Sandbox.delete_snapshot(built.template_id))
        self.assertFalse(Template.exists("mine"))

    def test_tenants_share_no_cached_step(self):
        template, seen = Template().from_template("python").run_cmd("mktemp -p ~"), set()
        for key in "E2B_API_KEY", "OTHER_KEY":
            own = {"api_key": os.environ[key]}
            Template.build(template, "random", cpu_count=1, memory_mb=512, **own)
            seen.add(self.sandbox("random", **own).commands.run("ls").stdout)
            e2b.Sandbox.delete_snapshot("random", **own)
        self.assertEqual(len(seen), 2)

    def test_a_build_that_cannot_be_done_says_why(self):
        for template, words in [
            (Template().from_template("python").run_cmd("echo no $((6 * 7)); false"), "no 42"),
            (Template().from_image("registry.test/image"), "--registry registry.test"),
            (Template().from_image("oci:/etc"), "fromImage"),
            (Template().from_template("nothing"), "not found"),
        ]:
            self.assertRaisesRegex(
                BuildException, words, Template.build, template, "bad", cpu_count=1
            )
