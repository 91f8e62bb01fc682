// The shapes of what the server sends. Only the type checker reads this file.

/**
 * An event of the log. Its other fields depend on its `kind`, as docs/events.md has them.
 * @typedef {{ kind: string, seq: number, time: number, run: string | null, branch: string, update: Update }
 *   & Record<string, any>} LogEvent
 */

/**
 * What an event changed, as page.py encodes it. A null branch is the event's own.
 * @typedef {object} Update
 * @property {number} [time]
 * @property {string} [run_status]
 * @property {string} [outcome]
 * @property {[branch: string | null, type: string, status: string][]} [transitions]
 * @property {[branch: string | null, id: string][]} [ended]
 * @property {[branch: string | null, id: string, kind: string, label: string][]} [began]
 */

/** @typedef {{ input_tokens: number, output_tokens: number, cost: number }} Usage */
/** @typedef {{ type: string, message: string, branch?: string, traceback?: string }} Failure */
/** @typedef {Partial<Record<"leaf" | "entity" | "positional" | "sequential" | "per_item", boolean>>} Traits */
/** @typedef {{ topology: string, entity: string, key: string }} Address */

/**
 * What waits for a person, as in `GET /inbox`.
 * @typedef {object} Request
 * @property {string} session
 * @property {string} run
 * @property {string} id
 * @property {string} kind
 * @property {string} branch
 * @property {string} agent
 * @property {number} seq
 * @property {number} since
 * @property {string | null} tool
 * @property {any} args
 * @property {any} bound
 * @property {unknown} said
 * @property {unknown} [input]
 * @property {boolean} [input_is_cut]
 * @property {string} [topology]
 * @property {string} [status]
 * @property {number | null} [until]
 */

/** @typedef {{ id: string, name: string, kind: string, note: string, role: string }} DrawnNode */
/** @typedef {{ source: string, target: string, label: string, dynamic: boolean }} DrawnEdge */

/**
 * As in `GET /topologies`.
 * @typedef {object} Topology
 * @property {string} name
 * @property {string | null} root
 * @property {any} input_schema
 * @property {{ name: string, input_schema: any }[]} entities
 * @property {DrawnNode[]} nodes
 * @property {DrawnEdge[]} edges
 */

export {};
