// Keeps the timers and servers of earlier cells from holding a script open.
//
// Only Node knows when the event loop has nothing left, and it says so with `beforeExit`. So for
// as long as a script runs, whatever is not the script's is unreferenced. It still works.

'use strict';

const { AsyncLocalStorage, createHook } = require('node:async_hooks');
const process = /** @type {any} */ (require('node:process'));
const { clearTimeout, setTimeout } = require('node:timers');
const { CHANNEL } = require('./channel.js');
const { instancesOf } = require('./inspection.js');

const sample = setTimeout(() => {});
clearTimeout(sample);
const TIMER = Object.getPrototypeOf(sample);

/**
 * @returns {{own: (action: () => void) => void, adopt: () => void, restore: () => void}} `own` runs
 *   the script, and `adopt` gives it the rest of the running callback.
 */
function setAside() {
  const hasTimers = process.getActiveResourcesInfo().includes('Timeout');
  const handles = process
    ._getActiveHandles()
    .filter((/** @type {any} */ it) => it._handle?.fd !== CHANNEL);
  // Nothing lists the timers.
  const older = [...handles, ...(hasTimers ? instancesOf(TIMER) : [])];
  if (older.length === 0) return { own: (action) => action(), adopt() {}, restore() {} };

  const held = new Set();
  let isRestored = false;
  const hold = (/** @type {any} */ resource) => {
    if (isRestored || resource.hasRef?.() === false) return;
    held.add(resource);
    resource.unref?.();
  };
  older.forEach(hold);

  // What those start in turn, such as the next timer of a chain, is not the script's either.
  const owner = new AsyncLocalStorage();
  const hook = createHook({
    init(_id, type, _trigger, resource) {
      // A handle is not ready for use until its constructor has returned.
      if (!owner.getStore() && type !== 'Immediate' && 'unref' in resource)
        process.nextTick(hold, resource);
    },
  }).enable();
  return {
    own: (action) => owner.run(true, action),
    adopt: () => owner.enterWith(true),
    restore() {
      isRestored = true;
      hook.disable();
      owner.disable();
      for (const resource of held) resource.ref?.();
    },
  };
}

module.exports = { setAside };
