// What only V8's inspector can do. It is used within the process, and opens no port.

'use strict';

const HANDOVER = '$keikiHandover';

/** @type {import('node:inspector').Session | undefined} */
let session;

/**
 * On the same thread, a command has been carried out when `post` returns.
 * @type {(method: string, parameters?: object) => any}
 */
function post(method, parameters) {
  if (!session) {
    session = new (require('node:inspector').Session)();
    session.connect();
  }
  let answer;
  session.post(method, parameters, (_error, result) => {
    answer = result;
  });
  return answer;
}

/**
 * Abandons all the JavaScript on the stack, running no `catch` or `finally`.
 * @returns {never}
 */
function terminate() {
  post('Runtime.terminateExecution');
  // V8 acts on it at its next check, which every loop has.
  for (;;);
}

/**
 * Searches the heap, which takes milliseconds.
 * @param {object} prototype
 * @returns {any[]} The objects that inherit from it.
 */
function instancesOf(prototype) {
  const objectGroup = HANDOVER;
  const box = { prototype, found: [] };
  Reflect.set(globalThis, HANDOVER, box);
  const { result } = post('Runtime.evaluate', { expression: `${HANDOVER}.prototype`, objectGroup });
  const { objects } = post('Runtime.queryObjects', {
    prototypeObjectId: result.objectId,
    objectGroup,
  });
  const functionDeclaration = `function () { ${HANDOVER}.found = this; }`;
  post('Runtime.callFunctionOn', { objectId: objects.objectId, functionDeclaration });
  post('Runtime.releaseObjectGroup', { objectGroup });
  Reflect.deleteProperty(globalThis, HANDOVER);
  return box.found;
}

module.exports = { instancesOf, terminate };
