// The service through E2B's JavaScript SDKs.
const assert = require("node:assert/strict");
const { test } = require("node:test");
const { Sandbox } = require("@e2b/code-interpreter");

const patient = { timeoutMs: 3_600_000, requestTimeoutMs: 600_000 };

test("commands, files, code and a pause", async () => {
  const box = await Sandbox.create(patient);
  const changed = new Promise((resolve) => {
    box.files.watchDir("/tmp", resolve, { timeoutMs: 0, onExit() {} }).then(async () => {
      await box.files.write("/tmp/a é.txt", "text");
    });
  });
  assert.equal((await changed).name, "a é.txt");
  await box.files.write([{ path: "b/c", data: "text" }, { path: "d", data: "" }]);
  assert.equal((await box.commands.run("cat b/c")).stdout, "text");
  await assert.rejects(box.commands.run("exit 3"), { exitCode: 3 });
  assert.equal(await box.files.exists("nothing"), false);
  await box.runCode("x = 6");

  await box.pause();
  const again = await Sandbox.connect(box.sandboxId, patient);
  assert.equal((await again.runCode("x * 7")).text, "42");
  assert.equal((await again.runCode("1 / 0")).error.name, "ZeroDivisionError");
  assert.equal(await again.files.read("b/c"), "text");
  await again.kill();
  assert.equal(await again.isRunning(), false);
});
