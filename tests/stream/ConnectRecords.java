import java.math.BigDecimal;
import java.util.Date;
import java.util.Map;
import java.util.Scanner;
import org.apache.kafka.connect.data.*;
import org.apache.kafka.connect.json.JsonConverter;

/** Kafka Connect's own converter. "read" parses each line of stdin. Otherwise each line is: id, text, site, day. */
public class ConnectRecords {
    public static void main(String[] arguments) {
        for (Scanner in = new Scanner(System.in); in.hasNextLine(); ) {
            String line = in.nextLine();
            if (arguments[0].equals("read")) {
                Struct row = (Struct) converter(true).toConnectData("topic", line.getBytes()).value();
                System.out.println(row.getStruct("collision_calibrated_prob").getFloat64("angle"));
            } else {
                write(line.split("\t"));
            }
        }
    }

    static void write(String[] cells) {
        long day = Long.parseLong(cells[3]);
        BigDecimal site = new BigDecimal(cells[2]).setScale(2);
        Date date = new Date(day * 86_400_000L);
        Schema micros = SchemaBuilder.int64().name("io.debezium.time.MicroTimestamp").build();
        Schema days = SchemaBuilder.int32().name("io.debezium.time.Date").build();
        Object[][] times = {
            {org.apache.kafka.connect.data.Date.SCHEMA, date}, {Timestamp.SCHEMA, date},
            {micros, day * 86_400_000_000L}, {days, (int) day},
        };
        for (int at = 0; at < times.length; at++) {
            for (boolean described : new boolean[] {true, false}) {
                Schema schema = SchemaBuilder.struct().optional()
                    .field("id", Schema.STRING_SCHEMA).field("text", Schema.STRING_SCHEMA)
                    .field("site", described ? Decimal.schema(2) : Schema.INT32_SCHEMA)
                    .field("time", (Schema) times[at][0]).build();
                Struct row = new Struct(schema).put("id", cells[0]).put("text", cells[1])
                    .put("site", described ? (Object) site : (Object) site.intValue()).put("time", times[at][1]);
                if (at < 2) {
                    print("connect", described, row);
                } else {
                    Schema change = SchemaBuilder.struct()
                        .field("before", schema).field("after", schema).field("op", Schema.STRING_SCHEMA).build();
                    print("debezium", described, new Struct(change).put("after", row).put("op", "c"));
                    print("delete", described, new Struct(change).put("before", row).put("op", "d"));
                }
            }
        }
    }

    static void print(String kind, boolean described, Struct value) {
        System.out.println(kind + " " + new String(converter(described).fromConnectData("topic", value.schema(), value)));
    }

    static JsonConverter converter(boolean described) {
        JsonConverter converter = new JsonConverter();
        converter.configure(Map.of("schemas.enable", described), false);
        return converter;
    }
}
