// A reader's unsaved edits. The gateway keeps them; one that it has not yet taken waits in this tab.

import { get, send } from "../api.js";
import { dismissNotices, notify } from "../dom.js";

const RETRY_MS = 2000;

export class Draft {
  /** Called after each change of `status`. */
  listeners = [];
  #turn = Promise.resolve();

  constructor(path, reader, shape, status, signal) {
    this.path = path;
    this.shape = shape;
    this.status = status;
    this.signal = signal;
    this.key = `unsent ${reader} ${path}`;
    this.unsent = JSON.parse(sessionStorage.getItem(this.key) ?? "[]");
  }

  get edits() {
    return this.status.edits + this.unsent.length;
  }

  /** What the reader has typed for their decision. It outlasts a reload. */
  get comment() {
    return sessionStorage.getItem(`comment ${this.key}`) ?? "";
  }

  set comment(text) {
    if (text) sessionStorage.setItem(`comment ${this.key}`, text);
    else sessionStorage.removeItem(`comment ${this.key}`);
  }

  add(edit) {
    this.#keep([...this.unsent, edit]);
    return this.flush();
  }

  /** Send what waits. It goes on waiting if the sign-in has expired, or the result has moved on. */
  flush = () =>
    this.#inTurn(async () => {
      while (this.unsent.length && !this.signal.aborted) {
        try {
          const body = { ...this.#seen(), shape: this.shape, edit: this.unsent[0] };
          const status = await send("POST", `${this.path}/draft/edits`, body);
          this.#keep(this.unsent.slice(1));
          this.#set(status);
          dismissNotices();
        } catch (error) {
          if (!(await this.#recover(error))) return;
        }
      }
    });

  undo = () =>
    this.#inTurn(async () => {
      if (!this.unsent.length)
        return this.#set(await send("POST", `${this.path}/draft/undo`, this.#seen()));
      this.#keep(this.unsent.slice(0, -1));
      this.#set(this.status);
    });

  discard = () =>
    this.#inTurn(async () => {
      await send("DELETE", `${this.path}/draft`);
      this.#keep([]);
    });

  /** Someone has saved a version, so what is shown of this draft's standing is out of date. */
  noticeVersion = () => this.#set(this.status);

  /** Returns how many edits were left out. */
  rebase = () =>
    this.#inTurn(async () => {
      const moved = await send("POST", `${this.path}/draft/rebase`);
      return this.status.edits - moved.edits;
    });

  /** Make a new version of the result from the draft. */
  save = (state) =>
    this.#inTurn(async () => {
      if (this.unsent.length) throw new Error("Some edits have not reached the gateway yet.");
      const { comment } = this;
      await send("POST", `${this.path}/versions`, { ...this.#seen(), state, comment });
      this.comment = "";
    });

  /** Deal with an edit that was not taken, and say whether to go on. Repeating one does no harm. */
  async #recover(error) {
    if (error.status === 401) return false;
    notify(error.message);
    if (error.status === 422) this.#keep(this.unsent.slice(1));
    else if (error.status === 409) {
      const now = await get(`${this.path}/draft`, this.signal);
      if (now.version !== this.status.version || now.digest === this.status.digest) return false;
      this.#set(now);
    } else if (error.status) return false;
    else await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    return true;
  }

  #seen() {
    return { version: this.status.version, digest: this.status.digest };
  }

  #set(status) {
    this.status = status;
    for (const listener of this.listeners) listener();
  }

  #keep(unsent) {
    this.unsent = unsent;
    if (unsent.length) sessionStorage.setItem(this.key, JSON.stringify(unsent));
    else sessionStorage.removeItem(this.key);
  }

  #inTurn(step) {
    const done = this.#turn.then(step);
    this.#turn = done.catch(() => {});
    return done;
  }
}
