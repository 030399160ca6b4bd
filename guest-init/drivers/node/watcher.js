// The thread that breaks into busy JavaScript at a SIGINT. See `interrupts.js`.

'use strict';

const { parentPort, workerData } = require('node:worker_threads');

/** @type {Int32Array} */
const shared = workerData;

/** The global that is called on the main thread. */
const HOOK = '$keikiBreakIn';
/** The words that the threads share: the last signal that was acted on, and the hook's answer. */
const SLOT = { TAKEN: 0, VERDICT: 1 };
const VERDICT = { NONE: 0, CARRY_ON: 1, TERMINATE: 2 };

/** @type {string} */
const INTERNALS = 'internal/test/binding';
const SIGINT = 2;
const RETRY_MILLISECONDS = 20;

/** @param {number} signal Counts from 1. */
function pursue(signal) {
  if (Atomics.load(shared, SLOT.TAKEN) >= signal) return;
  // A session that stayed connected would have Node announce a debugger at its exit.
  const session = new (require('node:inspector').Session)();
  session.connectToMainThread();
  session.post('Runtime.evaluate', { expression: `${HOOK}(${signal})` });
  Atomics.wait(shared, SLOT.VERDICT, VERDICT.NONE);
  if (Atomics.load(shared, SLOT.VERDICT) === VERDICT.TERMINATE) {
    session.post('Runtime.terminateExecution', () => setImmediate(() => session.disconnect()));
  } else {
    session.disconnect();
    // The main thread was idle or in Node's own code, and may yet enter a loop.
    setTimeout(pursue, RETRY_MILLISECONDS, signal);
  }
  Atomics.store(shared, SLOT.VERDICT, VERDICT.NONE);
}

if (parentPort) {
  // `process.on` gives a worker no signals, so this one is started with Node's internals exposed.
  const { Signal } = require(INTERNALS).internalBinding('signal_wrap');
  const handle = new Signal();
  let heard = 0;
  handle.onsignal = () => pursue(++heard);
  handle.start(SIGINT);
  parentPort.postMessage('ready');
}

module.exports = { HOOK, SLOT, VERDICT };
