// Runs cells in a warm Node for keiki-init, until init closes the socket.
//
// The arguments are `warm` or `cold`, the working directory, a rehearsal, and the preloads. What is
// left undone here, each clone of the saved machine does for itself. So the code that serves a cell
// is run often enough for V8 to have compiled it.

'use strict';

const process = require('node:process');
const { Channel, FLAGS } = require('./channel.js');
const { fatal } = require('./errors.js');
const random = require('./random.js');
const rich = require('./rich.js');
const { Runner } = require('./runner.js');
const { Scope } = require('./scope.js');
const streams = require('./streams.js');
const { Surroundings } = require('./surroundings.js');

const REHEARSALS = 12;
/** @type {[number, string][]} */
const THROWAWAY_CELLS = [
  [FLAGS.RESEED, '[1, "a"].length + Math.random()'],
  [0, 'const x = { a: [1, `b`] }; x'],
  [0, 'let f = (n) => { for (let i = 0; i < n; i++) process.stdout.write(""); };\nf(2)'],
  [0, 'await require("node:util").format("%s", new console.Console(process.stdout).group())'],
];

const [warmth, directory, rehearsal, ...preloads] = process.argv.splice(1).slice(1);
process.mainModule = undefined;

try {
  random.install();
} catch (error) {
  fatal('cannot give each copy of this Node random numbers of its own')(error);
}
const channel = new Channel((request) => runner.serve(request, channel));
const wait = () => channel.wait();
const input = streams.install(wait);
const scope = new Scope(
  rich.displayer((result) => channel.send(result)),
  wait,
);
preload();
const runner = new Runner(scope, new Surroundings(directory), input, warmth, async () => {
  if (warmth === 'warm') await rehearse();
  channel.answer(0);
});

function preload() {
  for (const name of preloads) {
    try {
      scope.preload(name);
    } catch (error) {
      fatal(`cannot preload the module '${name}'`)(error);
    }
  }
}

/** Serves throwaway cells, and leaves the globals and the surroundings as they were. */
async function rehearse() {
  const restore = scope.checkpoint();
  const cells = Array(REHEARSALS)
    .fill([...THROWAWAY_CELLS, [0, rehearsal]])
    .flat();
  for (const [flags, code] of [...cells, [0, '']]) {
    const env = flags & FLAGS.RESEED ? 'KEIKI_REHEARSAL=1\0' : '';
    await new Promise((done) => {
      runner.serve(
        { flags, fileName: '', directory, env, args: '', code },
        { answer: done, refuse: done },
      );
    });
  }
  restore();
  runner.count = 0;
}
