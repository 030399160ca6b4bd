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

/**
 * @param {number} signal
 * @returns {boolean} Whether the running code is being abandoned.
 */
function breakIn(signal) {
  // A session that stayed connected would have Node announce a debugger at its exit.
  const session = new (require('node:inspector').Session)();
  session.connectToMainThread();
  session.post('Runtime.evaluate', { expression: `${HOOK}(${signal})` });
  Atomics.wait(shared, SLOT.VERDICT, VERDICT.NONE);
  const isTaken = Atomics.load(shared, SLOT.VERDICT) === VERDICT.TERMINATE;
  if (isTaken) {
    session.post('Runtime.terminateExecution', () => setImmediate(() => session.disconnect()));
  } else {
    session.disconnect();
  }
  Atomics.store(shared, SLOT.VERDICT, VERDICT.NONE);
  return isTaken;
}

/** @param {number} signal Counts from 1. */
function pursue(signal) {
  if (Atomics.load(shared, SLOT.TAKEN) >= signal) return;
  // If the main thread was idle or in Node's own code, it may yet enter a loop.
  if (!breakIn(signal)) setTimeout(pursue, RETRY_MILLISECONDS, signal);
}

if (parentPort) {
  // `process.on` gives a worker no signals, so this one is started with Node's internals exposed.
  const { Signal } = require(INTERNALS).internalBinding('signal_wrap');
  const handle = new Signal();
  let heard = 0;
  handle.onsignal = () => pursue(++heard);
  handle.start(SIGINT);
  // The first costs several times what a later one does, and an overdue cell has little time.
  if (process.argv.includes('warm')) breakIn(0);
  parentPort.postMessage('ready');
}

module.exports = { HOOK, SLOT, VERDICT };
