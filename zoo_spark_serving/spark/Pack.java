import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.Map;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.catalyst.util.ArrayData;
import org.apache.spark.sql.connector.catalog.FunctionCatalog;
import org.apache.spark.sql.connector.catalog.Identifier;
import org.apache.spark.sql.connector.catalog.NamespaceChange;
import org.apache.spark.sql.connector.catalog.SupportsNamespaces;
import org.apache.spark.sql.connector.catalog.functions.*;
import org.apache.spark.sql.types.*;
import org.apache.spark.sql.util.CaseInsensitiveStringMap;

/**
 * A catalog with two functions, which give an array of floats, doubles, ints or longs as little-endian bytes.
 *
 * "pack" gives the values alone. If any is null, the result is twice as long plus one byte, so its length is odd.
 * The values are then followed by one byte for each value, which is 1 for a null, and by zeros.
 * "pack_record" always gives the values and then those bytes, so that arrays of one length give rows of one length.
 *
 * shortcuts.py compiles this with Janino, which comes with Spark and knows no generics.
 */
public class Pack implements FunctionCatalog, SupportsNamespaces, UnboundFunction, ScalarFunction {
    private String name = "pack";
    private DataType item;
    private boolean isFraction;
    private boolean isRecord;
    private int width;

    public void initialize(String name, CaseInsensitiveStringMap options) { this.name = name; }
    public String name() { return name; }
    public String description() { return "An array of numbers as bytes"; }
    public Identifier[] listFunctions(String[] namespace) { return new Identifier[0]; }
    public DataType[] inputTypes() { return new DataType[] {DataTypes.createArrayType(item)}; }
    public DataType resultType() { return DataTypes.BinaryType; }
    public Object produceResult(InternalRow row) { return invoke(row.getArray(0)); }

    // These keep code working that walks through all of a session's catalogs.
    public String[][] listNamespaces() { return new String[0][]; }
    public String[][] listNamespaces(String[] namespace) { return new String[0][]; }
    public Map loadNamespaceMetadata(String[] namespace) { return new java.util.HashMap(); }
    public void createNamespace(String[] namespace, Map metadata) { throw new UnsupportedOperationException(); }
    public void alterNamespace(String[] namespace, NamespaceChange[] changes) { throw new UnsupportedOperationException(); }
    public boolean dropNamespace(String[] namespace, boolean cascade) { return false; }

    /** This makes Spark pack in a step of its own. The UDF then gets rows, and needs no barrier. */
    public boolean isDeterministic() { return false; }

    public UnboundFunction loadFunction(Identifier identifier) {
        Pack function = new Pack();
        function.isRecord = identifier.name().equals("pack_record");
        return function;
    }

    public BoundFunction bind(StructType arguments) {
        Pack bound = new Pack();
        bound.item = ((ArrayType) arguments.fields()[0].dataType()).elementType();
        bound.isFraction = bound.item instanceof FloatType || bound.item instanceof DoubleType;
        bound.isRecord = isRecord;
        bound.width = bound.item.defaultSize();
        return bound;
    }

    public byte[] invoke(ArrayData array) {
        if (array == null) return null;
        int count = array.numElements();
        if (isRecord) return withNulls(array, count, (long) count * width + count);
        for (int at = 0; at < count; at++) {
            if (array.isNullAt(at)) return withNulls(array, count, 2L * count * width + 1);
        }
        ByteBuffer bytes = allocate((long) count * width);
        if (isFraction && width == 4) bytes.asFloatBuffer().put(array.toFloatArray());
        else if (isFraction) bytes.asDoubleBuffer().put(array.toDoubleArray());
        else if (width == 4) bytes.asIntBuffer().put(array.toIntArray());
        else bytes.asLongBuffer().put(array.toLongArray());
        return bytes.array();
    }

    private byte[] withNulls(ArrayData array, int count, long size) {
        ByteBuffer bytes = allocate(size);
        for (int at = 0; at < count; at++) {
            if (array.isNullAt(at)) bytes.put(count * width + at, (byte) 1);
            else if (isFraction && width == 4) bytes.putFloat(at * 4, array.getFloat(at));
            else if (isFraction) bytes.putDouble(at * 8, array.getDouble(at));
            else if (width == 4) bytes.putInt(at * 4, array.getInt(at));
            else bytes.putLong(at * 8, array.getLong(at));
        }
        return bytes.array();
    }

    private static ByteBuffer allocate(long size) {
        return ByteBuffer.allocate(Math.toIntExact(size)).order(ByteOrder.LITTLE_ENDIAN);
    }
}
