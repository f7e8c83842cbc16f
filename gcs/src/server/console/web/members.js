// The members of the GCS.

import { number } from "./format.js";
import { state, table } from "./parts.js";

export const memberTable = (members) =>
  table(
    members,
    {
      Address: (member) => member.address,
      Role: (member) => state(member.role),
      Log: (member) => member.lag !== null && `${number(member.lag)} behind`,
      Version: (member) => member.version,
      Problem: (member) => member.error,
    },
    { key: (member) => member.address },
  );
