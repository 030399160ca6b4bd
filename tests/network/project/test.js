const assert = require("node:assert");

assert.equal(require("pad")("7"), "007");
fetch(`${process.env.REGISTRY}pad`).then(async (answer) => {
  assert.equal((await answer.json()).name, "pad");
  console.log("the tests pass");
});
