// What every view shows at its top while the collector has a backlog, or has lost something.

export function banner() {}
