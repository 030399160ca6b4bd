// Parses cells with the copy of Acorn that Node carries for its own REPL, taught `!command`.

'use strict';

const process = require('node:process');
const vm = require('node:vm');

const ACORN = 'internal/deps/acorn/acorn/dist/acorn';

/** @type {typeof import('acorn')} */
const acorn = /** @type {any} */ ({});
vm.compileFunction(/** @type {any} */ (process).binding('natives')[ACORN], ['exports', 'module'], {
  filename: `node:${ACORN}`,
})(acorn, {});

const KEYWORD = /^(async|await|class|delete|false|function|import|new|null|this|true|typeof|void)$/;
const PATH = /^(\.{1,2}\/|~\/|(\/[\w.-]+)+(\s|$))/;
const ARGUMENT = /^\s+(?!in\s|instanceof\s)([\w"'.~$]|-\S|\/[^\s/*])/;

/**
 * `!ls -l` is JavaScript too. It is a command unless it negates a variable, in which case it would
 * be followed by an operator and not by an argument.
 * @param {string} line What follows the `!`.
 * @param {(name: string) => boolean} isVariable
 */
function isCommand(line, isVariable) {
  const [, word, rest] = /^ *([A-Za-z_$][\w$]*)(.*)/.exec(line) ?? [];
  if (!word) return PATH.test(line.trimStart());
  return !KEYWORD.test(word) && (!isVariable(word) || ARGUMENT.test(rest));
}

const CellParser = acorn.Parser.extend(
  (/** @type {any} */ Base) =>
    /** @type {any} */ (
      class extends Base {
        /** @param {unknown[]} args */
        parseStatement(...args) {
          const { input, start } = this;
          if (
            input[start] !== '!' ||
            input.slice(input.lastIndexOf('\n', start) + 1, start).trim()
          ) {
            return super.parseStatement(...args);
          }
          const [line] = /^(?:\\\r?\n|.)*/.exec(input.slice(start + 1)) ?? [''];
          const isVariable = (/** @type {string} */ name) =>
            name in globalThis ||
            this.scopeStack.some((/** @type {any} */ scope) =>
              [...scope.var, ...scope.lexical, ...scope.functions].includes(name),
            );
          if (!isCommand(line, isVariable)) return super.parseStatement(...args);
          const node = Object.assign(this.startNode(), { command: line });
          this.pos = start + 1 + line.length;
          this.end = this.pos;
          this.next();
          return this.finishNode(node, 'ShellStatement');
        }
      }
    ),
);

/**
 * Throws a SyntaxError that quotes the line.
 * @param {string} text
 * @param {string} name
 * @param {'cell' | 'module'} kind
 * @returns {any[]} The statements.
 */
function parse(text, name, kind) {
  const isCell = kind === 'cell';
  try {
    return (isCell ? CellParser : acorn.Parser).parse(text, {
      ecmaVersion: 'latest',
      sourceType: isCell ? 'script' : 'module',
      allowAwaitOutsideFunction: true,
      allowHashBang: true,
      allowImportExportEverywhere: isCell,
      preserveParens: true,
    }).body;
  } catch (/** @type {any} */ failure) {
    if (!failure.loc) throw failure;
    const { line, column } = failure.loc;
    const error = new SyntaxError(failure.message.replace(/ \(\d+:\d+\)$/, ''));
    const quote = `${text.split(/\r\n?|[\n\u2028\u2029]/)[line - 1]}\n${' '.repeat(column)}^`;
    error.stack = `${name}:${line}\n${quote}\n\n${error}\n    at ${name}:${line}:${column + 1}`;
    throw error;
  }
}

module.exports = { parse };
