// Describes what was thrown, with only the frames that are the user's.

'use strict';

const { writeSync } = require('node:fs');
const process = require('node:process');
const { inspect, types } = require('node:util');

const { Error, String } = globalThis;
const { reallyExit } = /** @type {any} */ (process);

const INTERRUPTED = 130;
const DEEPEST_STACK = 50;
// What follows the last frame, when an error has properties or is in a list, is kept.
const FRAME = /\n +at (.*?)(?=(?: \{|,)?$)/gm;

/** @param {string} frame */
function isHidden(frame) {
  return (
    frame.includes(`${__dirname}/`) ||
    /(^|[( ])node:(internal\/|vm:|async_hooks:|diagnostics_channel:)/.test(frame)
  );
}

/**
 * @param {unknown} thrown
 * @returns {import('./channel.js').Result & {type: 'error'}}
 */
function describe(thrown) {
  try {
    const shown = inspect(thrown).replace(FRAME, (line, frame) => (isHidden(frame) ? '' : line));
    if (types.isNativeError(thrown) || thrown instanceof Error) {
      // A subclass that sets no name inherits "Error".
      const name = (thrown.name === 'Error' && thrown.constructor?.name) || String(thrown.name);
      return { type: 'error', name, value: String(thrown.message), traceback: `${shown}\n` };
    }
    const value = typeof thrown === 'string' ? thrown : shown;
    return { type: 'error', name: 'Uncaught', value, traceback: `Uncaught ${shown}\n` };
  } catch {
    const value = '<unprintable>';
    return { type: 'error', name: 'Uncaught', value, traceback: `Uncaught ${value}\n` };
  }
}

/**
 * @param {string} stack
 * @returns {import('./channel.js').Result & {type: 'error'}}
 */
function interruption(stack) {
  const value = 'the cell was interrupted';
  return {
    type: 'error',
    name: 'Interrupted',
    value,
    traceback: `Interrupted: ${value}${stack}\n`,
  };
}

/** The lines of a stack trace for the user code beneath the inspector's call, if there is any. */
function userFrames() {
  const { prepareStackTrace, stackTraceLimit } = Error;
  try {
    Error.stackTraceLimit = DEEPEST_STACK;
    Error.prepareStackTrace = (_error, sites) => sites;
    const sites = /** @type {NodeJS.CallSite[]} */ (/** @type {unknown} */ (new Error().stack));
    return sites
      .filter((site) => site.isEval() || !/^(node:|$)/.test(site.getFileName() ?? ''))
      .map((site) => `\n    at ${site}`)
      .filter((line) => !isHidden(line))
      .join('');
  } finally {
    Object.assign(Error, { prepareStackTrace, stackTraceLimit });
  }
}

/**
 * @param {string} message
 * @returns {(error: unknown) => never} What ends a driver that cannot start.
 */
function fatal(message) {
  return (error) => {
    writeSync(2, `${describe(error).traceback}${message}\n`);
    return /** @type {never} */ (reallyExit(1));
  };
}

module.exports = { INTERRUPTED, describe, fatal, interruption, userFrames };
