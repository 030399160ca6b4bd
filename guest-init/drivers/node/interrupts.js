// Takes SIGINT, even while JavaScript is busy.
//
// Node's handlers wait for the event loop, and `vm`'s breakOnSigint starts a thread for each cell
// and covers nothing after an `await`. So a second thread, `watcher.js`, hears each signal too and
// breaks into this one through the inspector. Whichever comes first acts on the signal.

'use strict';

const { executionAsyncResource } = require('node:async_hooks');
const { _cache: modules } = /** @type {any} */ (require('node:module'));
const process = require('node:process');
const { clearTimeout } = require('node:timers');
const { Worker } = require('node:worker_threads');
const errors = require('./errors.js');
const { terminate } = require('./inspection.js');
const { HOOK, SLOT, VERDICT } = require('./watcher.js');

/** Is thrown past nobody: it only marks the call that tidies Node's state. */
const UNWINDING = new Error('unwinding');
const HANDSHAKE_NANOSECONDS = 1_000_000_000n;

const shared = new Int32Array(new SharedArrayBuffer(4 * Object.keys(SLOT).length));
const { bigint: now } = process.hrtime;
let isShielded = false;
let isUnwindingOwed = false;

/**
 * @param {(stack: string) => boolean} interrupt Is given the frames of any user code that is
 *   running, and says whether to abandon that.
 * @param {string} warmth
 * @param {() => void} ready
 * @returns {() => void} The listener for the signal.
 */
function install(interrupt, warmth, ready) {
  let heard = 0;
  const listener = () => {
    heard += 1;
    if (take(heard)) interrupt('');
  };

  /** Runs on top of whatever this thread was doing. */
  const breakIn = (/** @type {number} */ signal) => {
    const stack = errors.userFrames();
    let verdict = VERDICT.CARRY_ON;
    if (stack && take(signal) && interrupt(stack)) {
      if (isShielded) isUnwindingOwed = true;
      else verdict = VERDICT.TERMINATE;
    }
    if (verdict === VERDICT.TERMINATE) tidy();
    Atomics.store(shared, SLOT.VERDICT, verdict);
    Atomics.notify(shared, SLOT.VERDICT);
    // The order to terminate must be queued before any more code runs. This spins, since it may
    // have broken into an `Atomics.wait`, of which a thread can have only one.
    const deadline = now() + HANDSHAKE_NANOSECONDS;
    while (verdict === VERDICT.TERMINATE && Atomics.load(shared, SLOT.VERDICT) && now() < deadline);
  };

  process.on('SIGINT', listener);
  Object.defineProperty(globalThis, HOOK, { value: breakIn });
  const execArgv = ['--expose-internals', '--no-warnings'];
  const options = { workerData: shared, argv: [warmth], execArgv, env: {} };
  const watcher = new Worker(require.resolve('./watcher.js'), options);
  watcher.once('error', errors.fatal('cannot watch for interrupts')).once('message', () => {
    watcher.unref();
    ready();
  });
  return listener;
}

/** @param {number} signal Counts from 1. */
function take(signal) {
  if (signal <= shared[SLOT.TAKEN]) return false;
  Atomics.store(shared, SLOT.TAKEN, signal);
  return true;
}

/** @param {() => void} action Is not abandoned half done. */
function shielded(action) {
  isShielded = true;
  try {
    action();
  } finally {
    isShielded = false;
  }
  if (isUnwindingOwed) unwind();
}

/**
 * Abandons the running code, and returns to the event loop.
 * @returns {never}
 */
function unwind() {
  isUnwindingOwed = false;
  tidy();
  return terminate();
}

/** Does what the `finally` blocks in Node would have. */
function tidy() {
  const resource = /** @type {any} */ (executionAsyncResource());
  if (resource?._onTimeout) clearTimeout(resource);
  for (const name of Object.keys(modules)) {
    if (modules[name]?.loaded === false) delete modules[name];
  }
  // Node aborts if a callback ends with its stack of async contexts unbalanced. The handler of
  // uncaught exceptions empties that stack; no listener is to hear of it.
  const { emit, _fatalException: handle } = /** @type {any} */ (process);
  Object.assign(process, { emit: () => true });
  try {
    handle(UNWINDING);
  } finally {
    Object.assign(process, { emit });
  }
}

module.exports = { install, shielded, unwind };
