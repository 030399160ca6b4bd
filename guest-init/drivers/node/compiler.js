// Rewrites a cell, or an ES module, into scripts that `vm` can run. Every line keeps its number.
//
// A cell's top-level names become properties of the global object, so any later cell may declare
// them again, in any way, and older functions see the new value. V8's own REPL mode refuses to turn
// a `const` into a `let`, and has no `import`. `$keiki` is what `scope.js` provides.

'use strict';

const { parse } = require('./parser.js');

const { Set, JSON } = globalThis;

/**
 * @typedef {object} Compiled
 * @property {string} body Begins on line 0. If `isAsync`, it evaluates to a function that takes
 *   `$gate` and `$keiki`. Its value is the last expression's, in an array if `isAsync`.
 * @property {string} functions To be run first, if not empty.
 * @property {boolean} isAsync
 * @property {'none' | 'assigned' | 'plain'} value What kind of last expression it has.
 * @property {string[]} names What it declares.
 * @property {string[]} constants Those of the names that are.
 */

/** Rewrites one top-level statement. */
class Rewriter {
  isAsync = false;
  /** @type {string[]} */
  names = [];
  /** @type {string[]} */
  constants = [];
  /** Statements that run before all others. */
  imports = '';
  /** @type {[start: number, end: number, text: string][]} */
  #edits = [];
  /** Names that some inner scope declares. */
  #locals = new Set();
  /** @type {any[]} */
  #assigned = [];
  #text;
  #statement;
  #isCell;

  /**
   * @param {string} text
   * @param {any} statement
   * @param {boolean} isCell
   */
  constructor(text, statement, isCell) {
    this.#text = text;
    this.#statement = statement;
    this.#isCell = isCell;
    const inner = this.#unwrap(statement);
    this.isFunction = inner?.type === 'FunctionDeclaration' && Boolean(inner.id);
    if (inner) this.#visit(inner, undefined, false);
  }

  /**
   * @param {(name: string) => boolean} isConstant
   * @param {boolean} isReturned Whether its expression is the value of a function.
   */
  render(isConstant, isReturned) {
    const { start, end, expression } = this.#statement;
    for (const { name, start } of this.#assigned) {
      if (isConstant(name) && !this.#locals.has(name)) this.#insert(start, '$keiki.constants.');
    }
    if (isReturned) {
      this.#edits.unshift([start, start, ';return[(']);
      this.#insert(expression.end, ')]');
    }
    let [output, at] = ['', start];
    for (const [from, to, text] of this.#edits.sort((a, b) => a[0] - b[0])) {
      output += this.#text.slice(at, from) + text;
      at = to;
    }
    return output + this.#text.slice(at, end);
  }

  /**
   * Deals with `import` and `export`.
   * @param {any} node
   * @returns {any} What is left of the statement.
   */
  #unwrap(node) {
    if (!/^(Import|Export)/.test(node.type)) return node;
    if (node.source) this.#import(node);
    const inner = node.declaration;
    if (!inner || inner.id || inner.declarations) {
      this.#replace(node.start, inner?.start ?? node.end, ';');
    } else {
      // A default export with no name. What `!` precedes is an expression.
      this.#replace(node.start, inner.start, ';!(');
      this.#visit(inner, node, false);
      this.#insert(inner.end, ');');
      return undefined;
    }
    return inner;
  }

  /** @param {any} node */
  #import(node) {
    const specifiers = node.type === 'ImportDeclaration' ? node.specifiers : [];
    const key = (/** @type {any} */ it) => it.name ?? it.value;
    const wanted = specifiers.map((/** @type {any} */ it) =>
      it.type === 'ImportNamespaceSpecifier' ? null : key(it.imported ?? { name: 'default' }),
    );
    const attributes = (node.attributes ?? []).map((/** @type {any} */ it) => [
      key(it.key),
      it.value.value,
    ]);
    const args = JSON.stringify([node.source.value, wanted, Object.fromEntries(attributes)]);
    this.names = specifiers.map((/** @type {any} */ it) => it.local.name);
    this.isAsync = true;
    const target = `${this.#isCell ? '' : 'const'}[${this.names}]`;
    this.imports = `${target}=await $gate($keiki.bindings(...${args}));`;
  }

  /** @type {(node: any, parent: any, isInFunction: boolean) => void} */
  #visit(node, parent, isInFunction) {
    const close = this.#open(node, parent, isInFunction);
    const isInside = isInFunction || /Function|StaticBlock/.test(node.type);
    for (const key in node) {
      const field = node[key];
      if (typeof field !== 'object' || field === null) continue;
      for (const child of Array.isArray(field) ? field : [field]) {
        if (child?.type) this.#visit(child, node, isInside);
      }
    }
    if (close) this.#insert(...close);
  }

  /**
   * Makes the edits that come before a node's children.
   * @type {(node: any, parent: any, isInFunction: boolean) => [number, string] | undefined}
   * @returns The insertion that comes after them.
   */
  #open(node, parent, isInFunction) {
    switch (node.type) {
      case 'VariableDeclaration':
        return this.#declare(node, parent, isInFunction);
      case 'ClassDeclaration':
      case 'ClassExpression':
      case 'FunctionDeclaration':
      case 'FunctionExpression':
      case 'ArrowFunctionExpression':
      case 'CatchClause':
        this.#shadow([parent && node.id, node.param, ...(node.params ?? [])]);
        if (parent || !node.id) return undefined;
        this.names.push(node.id.name);
        if (!this.#isCell || node.type !== 'ClassDeclaration') return undefined;
        this.#insert(node.start, `;${node.id.name}=`);
        return [node.end, ';'];
      case 'AssignmentExpression':
      case 'UpdateExpression': {
        const target = node.left ?? node.argument;
        if (target.type === 'Identifier') this.#assigned.push(target);
        return undefined;
      }
      case 'ImportExpression':
        this.#insert(node.start, '$keiki.');
        return undefined;
      case 'MetaProperty':
        if (node.meta.name === 'import') this.#replace(node.start, node.meta.end, '$keiki');
        return undefined;
      case 'ShellStatement':
        this.#replace(node.start, node.end, `void $keiki.shell(${JSON.stringify(node.command)});`);
        return undefined;
      // The gate keeps a cell that has been interrupted from going on when its wait ends.
      case 'AwaitExpression':
        if (isInFunction) return undefined;
        this.isAsync = true;
        this.#insert(node.argument.start, ' $gate(');
        return [node.end, ')'];
      case 'ForOfStatement':
        if (isInFunction || !node.await) return undefined;
        this.isAsync = true;
        this.#insert(node.body.start, '{await $gate();');
        return [node.end, '}'];
      default:
        return undefined;
    }
  }

  /**
   * Turns a declaration of globals into assignments.
   * @type {(node: any, parent: any, isInFunction: boolean) => [number, string] | undefined}
   */
  #declare(node, parent, isInFunction) {
    const patterns = node.declarations.map((/** @type {any} */ it) => it.id);
    const isGlobal = node.kind === 'var' ? !isInFunction : !parent && !node.kind.endsWith('using');
    if (node.kind === 'await using' && !isInFunction) this.isAsync = true;
    if (!this.#isCell || !isGlobal) {
      this.#shadow(patterns);
      return undefined;
    }
    const names = patterns.flatMap(boundNames);
    this.names.push(...names);
    if (node.kind === 'const') this.constants.push(...names);
    const keywordEnd = node.start + node.kind.length;
    if (parent?.left === node) {
      this.#replace(node.start, keywordEnd, '');
      return undefined;
    }
    // Unlike a bracket, `!` cannot continue a line before it that has no semicolon.
    this.#replace(node.start, keywordEnd, '!(');
    for (const { init, end } of node.declarations) {
      if (!init && node.kind === 'let') this.#insert(end, '=void 0');
    }
    const { end } = node.declarations.at(-1);
    return [end, parent?.init === node || end < node.end ? ')' : ');'];
  }

  /** @param {any[]} patterns */
  #shadow(patterns) {
    for (const name of patterns.flatMap(boundNames)) this.#locals.add(name);
  }

  /** @type {(at: number, text: string) => void} */
  #insert(at, text) {
    this.#edits.push([at, at, text]);
  }

  /** @type {(start: number, end: number, text: string) => void} */
  #replace(start, end, text) {
    const room = blank(this.#text.slice(start, end));
    this.#edits.push([
      start,
      end,
      text + room.replace(/^ */, (spaces) => spaces.slice(text.length)),
    ]);
  }
}

/** @type {(pattern: any) => string[]} */
function boundNames(pattern) {
  if (!pattern) return [];
  if (pattern.type === 'Identifier') return [pattern.name];
  const parts = pattern.properties ??
    pattern.elements ?? [pattern.value ?? pattern.left ?? pattern.argument];
  return parts.flatMap(boundNames);
}

/** @param {string} text */
function blank(text) {
  return text.replace(/./g, ' ');
}

/**
 * @param {string} source
 * @param {string} name
 * @param {'cell' | 'module'} kind
 * @param {Set<string>} [older] The constants of earlier cells.
 * @returns {Compiled}
 */
function compile(source, name, kind, older = new Set()) {
  const isCell = kind === 'cell';
  const [text, statements] = read(source.replace(/^\ufeff/, '').replace(/^#!/, '//'), name, kind);
  const parts = statements.map((statement) => new Rewriter(text, statement, isCell));
  const names = isCell ? parts.flatMap((part) => part.names) : [];
  const constants = parts.flatMap((part) => part.constants);
  const isAsync = !isCell || parts.some((part) => part.isAsync);
  const isConstant = (/** @type {string} */ it) =>
    names.includes(it) ? constants.includes(it) : older.has(it);
  const last = statements.findLast((statement) => statement.type !== 'EmptyStatement');
  const shown = isCell && last?.type === 'ExpressionStatement' ? last.expression : undefined;

  // Within the async function, a cell's functions would be local. They go in a script of their own.
  const isSplit = isCell && isAsync && parts.some((part) => part.isFunction);
  let [body, functions, at] = ['', '', 0];
  statements.forEach((statement, i) => {
    const gap = text.slice(at, statement.start);
    const code = parts[i].render(isConstant, isAsync && Boolean(shown) && statement === last);
    const isMoved = isSplit && parts[i].isFunction;
    body += gap + (isMoved ? `;${blank(code).replace(' ', '')}` : code);
    if (isSplit)
      functions +=
        blank(gap) + (isMoved ? code : blank(text.slice(statement.start, statement.end)));
    at = statement.end;
  });

  const strict = !isCell || statements[0]?.directive === 'use strict' ? '"use strict";' : '';
  const imports = parts.map((part) => part.imports).join('');
  return {
    body: isAsync ? `async($gate,$keiki)=>{${strict}${imports}\n${body}\n}` : `\n${body}`,
    functions: isSplit ? `${strict}\n${functions}` : '',
    isAsync,
    value: shown ? (shown.type === 'AssignmentExpression' ? 'assigned' : 'plain') : 'none',
    names,
    constants,
  };
}

/**
 * As in a REPL, a cell in braces is an object if it can be one.
 * @type {(text: string, name: string, kind: 'cell' | 'module') => [string, any[]]}
 */
function read(text, name, kind) {
  if (kind === 'cell' && /^\s*\{/.test(text) && /\}\s*$/.test(text)) {
    try {
      return [`(${text})`, parse(`(${text})`, name, kind)];
    } catch {
      // It is a block.
    }
  }
  return [text, parse(text, name, kind)];
}

module.exports = { compile };
