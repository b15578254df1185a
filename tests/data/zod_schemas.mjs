// Prints zod_schemas.json. It needs:
//   npm install zod@4 zod3@npm:zod@3.23.8 zod-to-json-schema --legacy-peer-deps
import { z as z4 } from "zod";
import { z as z3 } from "zod3";
import { zodToJsonSchema } from "zod-to-json-schema";

function common(z) {
  const point = z.object({ x: z.number().int(), y: z.number().min(0).max(1).optional() });
  const tree = z.lazy(() => z.object({ value: z.boolean(), children: z.array(tree).max(2) }));
  return {
    record: z.record(z.string(), z.boolean()),
    enum_record: z.record(z.enum(["low", "high"]), z.boolean()),
    pattern_record: z.record(z.string().regex(/^[a-c]{2}$/), z.boolean()),
    email: z.string().email(),
    uuid: z.string().uuid(),
    url: z.string().url(),
    datetime: z.string().datetime(),
    date: z.string().date(),
    base64: z.string().base64(),
    cuid: z.string().cuid(),
    ulid: z.string().ulid(),
    affixes: z.string().startsWith("a[").endsWith("{z}").includes("&&"),
    integer: z.number().int().positive().multipleOf(5),
    nullable: z.enum(["a", "b"]).nullable(),
    optional_items: z.array(z.boolean().optional()).max(3),
    tuple: z.tuple([z.literal(1), z.boolean()]),
    reused: z.object({ from: point.nullable(), to: point }),
    tagged: z.discriminatedUnion("kind", [
      z.object({ kind: z.literal(1), at: point }),
      z.object({ kind: z.literal(2), at: z.boolean() }),
    ]),
    tree,
  };
}

const only4 = { guid: z4.guid(), cidr: z4.cidrv4(), phone: z4.e164(), host: z4.hostname() };
only4.never = z4.object({ a: z4.never().optional() });
const dialects = {
  zod3: [z3, {}, (schema) => zodToJsonSchema(schema)],
  zod3_openapi: [z3, {}, (schema) => zodToJsonSchema(schema, { target: "openApi3" })],
  zod4: [z4, only4, (schema) => z4.toJSONSchema(schema, { reused: "ref" })],
};
const lines = Object.entries(dialects).flatMap(([dialect, [z, own, convert]]) =>
  Object.entries({ ...common(z), ...own }).map(
    ([name, value]) => `"${dialect}/${name}": ${JSON.stringify(convert(z.object({ value })))}`,
  ),
);
console.log(`{\n${lines.join(",\n")}\n}`);
